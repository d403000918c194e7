"""From prompts to ids, and from new ids to text."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import tokenizers

from blankverse.data_pipeline.tokenizers.tokenizer import Framing, Ids, Tokenizer
from blankverse.huggingface.tokenizer import convert_tokenizer
from blankverse.inference.request import Finish

_SENTINEL = re.compile(r"\s*(<extra_id_\d+>)")
_UNFINISHED = "\ufffd"


class Texts:
    def __init__(self, tokenizer: Tokenizer, framing: Framing) -> None:
        self.tokenizer, self._framing, self._word = tokenizer, framing, tokenizer.encode("a").tolist()
        self.opening, self.closing = (np.array([tokenizer[name] for name in names], np.int32) for names in framing)

    def parsed(self, prompt: str) -> Ids:
        """Unlike a corpus, a prompt may spell special tokens. They are read as an exported tokenizer reads them."""
        if not any(spelling in prompt for spelling in self.tokenizer.special):
            return self.tokenizer.encode(prompt)
        return np.array(self._exported.encode(prompt, add_special_tokens=False).ids, np.int32)

    def decoded(self, ids: Iterable[int], *, continues: bool = True) -> str:
        """A text that `continues` another keeps its first space. A model may have more ids than its tokenizer."""
        lead, decode = self._word * continues, self.tokenizer.decode
        return decode([*lead, *(index for index in ids if index < len(self.tokenizer))]).removeprefix(decode(lead))

    def sentinel_fills(self, prompt: str, ids: Sequence[int]) -> list[str] | None:
        """A target gives each sentinel and then what it stood for. None if the prompt has no sentinel."""
        sentinels = {index: text for text, index in self.tokenizer.special.items() if _SENTINEL.fullmatch(text)}
        spans: dict[str, list[int]] = {}
        span: list[int] = []
        for index in ids:
            if index in sentinels:
                spans.setdefault(sentinels[index], span := [])
            else:
                span.append(index)
        wanted = _SENTINEL.findall(prompt)
        return [self.decoded(spans.get(text, [])) for text in wanted] if wanted and sentinels else None

    def filled(self, prompt: str, fills: Sequence[str], blank: str | None = None) -> str:
        """With its sentinels replaced, or else each `blank`. A fill brings its own space."""
        pattern, remaining = _SENTINEL if blank is None else re.compile(rf" ?{re.escape(blank)}"), iter(fills)
        return pattern.sub(lambda found: next(remaining) if found.start() else next(remaining).lstrip(" "), prompt)

    @functools.cached_property
    def _exported(self) -> tokenizers.Tokenizer:
        return convert_tokenizer(self.tokenizer, self._framing)


class Completion:
    """One row's new tokens, up to its end."""

    def __init__(
        self, texts: Texts, ends: Collection[int], stops: Sequence[str], limit: tuple[int, Finish], *, continues: bool
    ) -> None:
        self._texts, self._ends, self._stops, self._limit, self._continues = texts, ends, stops, limit, continues
        self.ids: list[int] = []
        self.finish: Finish | None = None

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
