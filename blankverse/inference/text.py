"""The text side of generation: encoding and framing prompts, and decoding the new tokens."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tokenizers

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.data_pipeline.tokenizers.json_model import special_token
from blankverse.data_pipeline.tokenizers.tokenizer import SENTINEL, Framing, Ids, Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.tokenizer import convert_tokenizer
from blankverse.inference.request import FinishReason
from blankverse.objectives.registry import Objective

_SENTINEL = re.compile(f" ?({SENTINEL.pattern})")
_REPLACEMENT_CHARACTER = "\ufffd"


class TextCodec:
    """Converts prompts to ids and new ids to text, for a tokenizer and the special tokens around its inputs."""

    def __init__(self, tokenizer: Tokenizer, framing: Framing, vocab_size: int | None = None) -> None:
        self.tokenizer, self._framing = tokenizer, framing
        self._unembedded = [
            text for text, index in tokenizer.special.items() if index >= (vocab_size or len(tokenizer))
        ]
        self._lead_word = tokenizer.encode("a").tolist()
        if self._lead_word == [tokenizer.find("unk")]:  # A vocabulary of whole words may lack it.
            self._lead_word = tokenizer.ordinary_ids[:1].tolist()
        self.mask = tokenizer.special_text("mask")
        self._special = {index: text for text, index in tokenizer.special.items()}
        if tokenizer.has_whole_words:
            self._special[tokenizer["unk"]] = f" {tokenizer.special_text('unk')}"
        self.opening, self.closing = (np.array([tokenizer[name] for name in names], np.int32) for names in framing)

    def encode_prompt(self, prompt: str) -> Ids:
        """Encode a prompt. Unlike a corpus, it may contain special tokens, read as an exported tokenizer would."""
        if not any(special in prompt for special in self.tokenizer.special):
            return self.tokenizer.encode(prompt)
        if token := next((text for text in self._unembedded if text in prompt), None):
            raise UserError(f"the prompt has {token}, for which the model has no embedding. Remove it.")
        prompt = prompt if self.mask is None else prompt.replace(f" {self.mask}", self.mask)
        return np.array(self._exported.encode(prompt, add_special_tokens=False).ids, np.int32)

    def decode(self, ids: Iterable[int], *, continues: bool = True) -> str:
        """Decode ids, special tokens included. A text that `continues` another keeps its leading space."""
        text, decode_plain = "", self.tokenizer.decode
        known = (index for index in ids if index < len(self.tokenizer))  # A model may have more ids.
        for is_special, run in itertools.groupby(known, self._special.__contains__):
            if is_special:
                text += "".join(self._special[index] for index in run)
            else:
                # A tokenizer may strip a text's first space, so decode after a word and then remove that.
                lead = self._lead_word if continues or text else []
                text += decode_plain([*lead, *run]).removeprefix(decode_plain(lead))
        return text if continues or not self.tokenizer.has_whole_words else text.removeprefix(" ")

    def find_sentinels(self, prompt: str) -> list[str]:
        return [text for text in _SENTINEL.findall(prompt) if text in self.tokenizer.special]

    def sentinel_fills(self, target: Sequence[int]) -> dict[str, str]:
        """Return the text that follows each sentinel in a target."""
        spans: dict[str, list[int]] = {}
        span: list[int] = []
        for index in target:
            if index in self._special:
                spans.setdefault(self._special[index], span := [])
            else:
                span.append(index)
        return {text: self.decode(span) for text, span in spans.items()}

    def fill_sentinels(self, prompt: str, fills: Mapping[str, str]) -> str:
        """Replace a prompt's sentinels with their fills. A sentinel that has no fill is kept."""
        return _SENTINEL.sub(lambda found: _fit_spacing(found, fills.get(found[1], found[0])), prompt)

    def fill_masks(
        self, prompt: str, ids: Sequence[int], decode_fill: Callable[[list[int]], str]
    ) -> tuple[str, list[str]]:
        """Return the filled prompt and the fills. Adjacent masks are one blank, as a character may be many tokens."""
        remaining, fills, mask = iter(ids), [], str(self.mask)

        def fill(found: re.Match[str]) -> str:
            fills.append(decode_fill(list(itertools.islice(remaining, found[0].count(mask)))))
            return _fit_spacing(found, fills[-1])

        return re.sub(rf"( ?{re.escape(mask)})+", fill, prompt), fills

    @functools.cached_property
    def _exported(self) -> tokenizers.Tokenizer:
        pipeline = convert_tokenizer(self.tokenizer, self._framing)
        # The exported mask token absorbs all the whitespace before it, which would hide newlines and indentation.
        if self.mask:
            pipeline.add_special_tokens([special_token(self.mask, stands_for_words=False)])
        return pipeline


def _fit_spacing(blank: re.Match[str], fill: str) -> str:
    """Strip a fill's leading space if its blank is at the start of the text."""
    return fill if blank.start() else fill.lstrip(" ")


@dataclass
class Completion:
    """Collects one row's new tokens until an end token, a stop string or the limit."""

    codec: TextCodec
    ends: Collection[int]
    stops: Sequence[str]
    limit: tuple[int, FinishReason]
    continues: bool
    ids: list[int] = field(default_factory=list)
    finish: FinishReason | None = None

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.finish is None:
                self.ids.append(token)
                if token in self.ends:
                    self.finish = "end"
                elif self.stops and any(map(self._full_text().__contains__, self.stops)):
                    self.finish = "stop"
                elif len(self.ids) == self.limit[0]:
                    self.finish = self.limit[1]

    @property
    def text(self) -> str:
        """The text so far. Until it is finished, this omits what may be the start of a character or a stop string."""
        text = self._full_text()
        if self.finish is not None:
            return text[: min((text.find(stop) for stop in self.stops if stop in text), default=None)]
        text = text.rstrip(_REPLACEMENT_CHARACTER)
        begun = (size for stop in self.stops for size in range(len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)]

    def _full_text(self) -> str:
        return self.codec.decode(self.ids[: -1 if self.finish == "end" else None], continues=self.continues)


class PromptFormat:
    """The special tokens around a prompt, which generation and scoring place as training did."""

    def __init__(self, pretrained: PretrainedModel) -> None:
        self.tokenizer, framing = pretrained.tokenizer_and_framing()
        objective = Objective.of(pretrained.config)
        host, settings = objective.host_class, objective.settings
        self._opening, self.closing = map(self._ids, framing)
        self._modes = self._ids(host.prompt_openings(settings))
        self._default_mode = {
            has_sentinels: self._ids([host.default_opening(settings, has_sentinels=has_sentinels)])
            for has_sentinels in (False, True)
        }
        # A published T5 may have been fine-tuned to answer without a sentinel, and none of its files says so.
        self.gap = self._ids([] if pretrained.objective_is_guessed else [getattr(host, "gap_token", None)])
        """The sentinel that stands for a continuation. It ends the prompt and begins the answer."""
        has_encoder = pretrained.config.model.stack == "encoder-decoder"
        self.answer_continues = not (has_encoder and (pretrained.objective_is_guessed or objective.has_own_loader))
        """Whether the answer is the rest of the prompt's text, and not a text of its own."""

    def frame(self, prompt: Ids, *, has_sentinels: bool = False) -> Ids:
        """Return what the model reads before it answers. A mode token that begins the prompt is kept."""
        mode = prompt[:0] if np.isin(prompt[:1], self._modes).any() else self._default_mode[has_sentinels]
        gap = prompt[:0] if has_sentinels else self.gap
        return np.concatenate([self._opening, mode, prompt, gap, self.closing]).astype(np.int32)

    def _ids(self, names: Iterable[str | None]) -> Ids:
        return np.array([self.tokenizer[name] for name in names if name is not None], np.int32)
