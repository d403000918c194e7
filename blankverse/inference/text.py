"""From prompts to ids, and from new ids to text."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import tokenizers

from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.data_pipeline.tokenizers.json_model import special_token
from blankverse.data_pipeline.tokenizers.tokenizer import SENTINEL, Framing, Ids, Tokenizer
from blankverse.huggingface.tokenizer import convert_tokenizer
from blankverse.inference.request import FinishReason
from blankverse.objectives.protocols import GapFiller
from blankverse.objectives.registry import Objective

_SENTINEL = re.compile(f" ?({SENTINEL.pattern})")
_UNFINISHED = "\ufffd"


class TextCodec:
    def __init__(self, tokenizer: Tokenizer, framing: Framing) -> None:
        self.tokenizer, self._framing, self._word = tokenizer, framing, tokenizer.encode("a").tolist()
        if self._word == [tokenizer.find("unk")]:  # A vocabulary of whole words may lack it.
            self._word = tokenizer.ordinary_ids[:1].tolist()
        self.mask, self._special = (
            tokenizer.special_text("mask"),
            {index: text for text, index in tokenizer.special.items()},
        )
        if tokenizer.has_whole_words:
            self._special[tokenizer["unk"]] = f" {tokenizer.special_text('unk')}"
        self.opening, self.closing = (np.array([tokenizer[name] for name in names], np.int32) for names in framing)

    def parsed(self, prompt: str) -> Ids:
        """Unlike a corpus, a prompt may spell special tokens. They are read as an exported tokenizer reads them."""
        if not any(spelling in prompt for spelling in self.tokenizer.special):
            return self.tokenizer.encode(prompt)
        prompt = prompt if self.mask is None else prompt.replace(f" {self.mask}", self.mask)
        return np.array(self._exported.encode(prompt, add_special_tokens=False).ids, np.int32)

    def decoded(self, ids: Iterable[int], *, continues: bool = True) -> str:
        """With special tokens spelt out. A text that `continues` another keeps its first space."""
        text, decode = "", self.tokenizer.decode
        known = (index for index in ids if index < len(self.tokenizer))  # A model may have more ids.
        for is_special, run in itertools.groupby(known, self._special.__contains__):
            if is_special:
                text += "".join(self._special[index] for index in run)
            else:
                lead = self._word * (continues or bool(text))
                text += decode([*lead, *run]).removeprefix(decode(lead))
        return text if continues or not self.tokenizer.has_whole_words else text.removeprefix(" ")

    def sentinels_in(self, prompt: str) -> list[str]:
        return [text for text in _SENTINEL.findall(prompt) if text in self.tokenizer.special]

    def sentinel_fills(self, target: Sequence[int]) -> dict[str, str]:
        """A target gives each sentinel and then what it stood for."""
        spans: dict[str, list[int]] = {}
        span: list[int] = []
        for index in target:
            if index in self._special:
                spans.setdefault(self._special[index], span := [])
            else:
                span.append(index)
        return {text: self.decoded(span) for text, span in spans.items()}

    def with_sentinels_filled(self, prompt: str, fills: Mapping[str, str]) -> str:
        """One that has no fill stays."""
        return _SENTINEL.sub(lambda found: _fitted(found, fills.get(found[1], found[0])), prompt)

    def with_masks_filled(
        self, prompt: str, ids: Sequence[int], spelt: Callable[[list[int]], str]
    ) -> tuple[str, list[str]]:
        """And the fills. Neighbouring masks are one blank, since a character may take several tokens."""
        remaining, fills, mask = iter(ids), [], str(self.mask)

        def fill(found: re.Match[str]) -> str:
            fills.append(spelt(list(itertools.islice(remaining, found[0].count(mask)))))
            return _fitted(found, fills[-1])

        return re.sub(rf"( ?{re.escape(mask)})+", fill, prompt), fills

    @functools.cached_property
    def _exported(self) -> tokenizers.Tokenizer:
        pipeline = convert_tokenizer(self.tokenizer, self._framing)
        # Its mask would take all the whitespace before it, and so hide a line's break and indent from the model.
        pipeline.add_special_tokens([special_token(text, stands_for_words=False) for text in filter(None, [self.mask])])
        return pipeline


def _fitted(blank: re.Match[str], fill: str) -> str:
    """A fill brings its own space, which the start of a text does not need."""
    return fill if blank.start() else fill.lstrip(" ")


class Completion:
    """One row's new tokens, up to its end."""

    def __init__(
        self,
        texts: TextCodec,
        ends: Collection[int],
        stops: Sequence[str],
        limit: tuple[int, FinishReason],
        *,
        continues: bool,
    ) -> None:
        self._texts, self._ends, self._stops, self._limit, self._continues = texts, ends, stops, limit, continues
        self.ids: list[int] = []
        self.finish: FinishReason | None = None

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.finish is None:
                self.ids.append(token)
                if token in self._ends:
                    self.finish = "end"
                elif self._stops and any(map(self._whole().__contains__, self._stops)):
                    self.finish = "stop"
                elif len(self.ids) == self._limit[0]:
                    self.finish = self._limit[1]

    @property
    def text(self) -> str:
        """Until the end, without what may still turn out to be part of a character or of a stop string."""
        text = self._whole()
        if self.finish is not None:
            return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]
        text = text.rstrip(_UNFINISHED)
        begun = (size for stop in self._stops for size in range(len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)]

    def _whole(self) -> str:
        return self._texts.decoded(self.ids[: -1 if self.finish == "end" else None], continues=self._continues)


class PromptFormat:
    """How one model is asked for a continuation, or for the spans that a prompt's sentinels stand for."""

    def __init__(self, source: PretrainedModel) -> None:
        self.tokenizer, framing = source.tokenizer_and_framing()
        objective = Objective.of(source.config)
        host, settings = objective.host_class, objective.settings
        self._opening, self.closing = map(self._ids, framing)
        self._modes = self._ids(host.prompt_openings(settings))
        self._default_mode = {
            has_sentinels: self._ids([host.default_opening(settings, has_sentinels=has_sentinels)])
            for has_sentinels in (False, True)
        }
        # A published T5 may have been fine-tuned to answer without a sentinel, and none of its files says so.
        gap_token = host.gap_token if isinstance(host, GapFiller) else None
        self.gap = self._ids([] if source.objective_is_guessed else [gap_token])
        """The sentinel that stands for a continuation. It ends the prompt and begins the answer."""
        is_paired = source.config.model.stack == "encoder-decoder"
        self.answer_continues = not (is_paired and (source.objective_is_guessed or objective.has_own_loader))
        """Whether the answer is the rest of the prompt's text, and not a text of its own."""

    def frame(self, prompt: Ids, *, has_sentinels: bool = False) -> Ids:
        """Return what the model reads before it answers. A mode token that begins the prompt is kept."""
        mode = prompt[:0] if np.isin(prompt[:1], self._modes).any() else self._default_mode[has_sentinels]
        gap = prompt[:0] if has_sentinels else self.gap
        return np.concatenate([self._opening, mode, prompt, gap, self.closing]).astype(np.int32)

    def _ids(self, names: Iterable[str | None]) -> Ids:
        return np.array([self.tokenizer[name] for name in names if name is not None], np.int32)
