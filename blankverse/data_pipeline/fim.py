"""Fill in the middle: a text is cut at two characters, and its middle is moved to the end.

Cuts between tokens would never teach a model to finish a word, so each part is tokenized on its own. The sentinels go
in as ids. `prepare` does this to whole documents, and the `fim` objective to what a row holds of each.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from blankverse.configs.effects import unless
from blankverse.configs.settings import Fraction, Settings
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks
from blankverse.data_pipeline.tokenizers.tokenizer import FIM_ROLES, FIM_TOKENS, Ids, Tokenizer, encode_chunked
from blankverse.errors import UserError

SpmLayout = Literal["joined", "split"]
FimFamily = Literal["starcoder", "code-llama", "deepseek", "qwen"]
Layout = Literal["psm", SpmLayout]

DRAWS_PER_TEXT = 4
"""For each text: whether it is rearranged, its order, and its two cuts."""

_AWKWARD = "if Ab_c:\r\n\t  return  x \n\n"

Part = TypeVar("Part")


class FimSettings(Settings):
    fim_rate: Fraction | None = 0.5
    """The chance that a text is rearranged. At 0 the tokenizer still gets the sentinels, and at `null` it does not."""
    spm_share: Annotated[Fraction, unless("objective.fim_rate", None)] = 0.5
    """The chance that its suffix then comes first (SPM), and not its prefix (PSM)."""
    spm_layout: Annotated[SpmLayout, unless("objective.fim_rate", None), unless("objective.spm_share", 0)] = "joined"
    """PRE SUF suffix MID prefix middle, or if `split`, SUF suffix PRE prefix MID middle."""
    fim_tokens: Annotated[FimFamily, unless("objective.fim_rate", None)] = "starcoder"
    """Whose sentinels are added to a tokenizer that has none of the four families'."""

    @property
    def sentinels(self) -> tuple[str, ...]:
        return () if self.fim_rate is None else FIM_TOKENS[self.fim_tokens]


class FimParts(NamedTuple):
    prefix: Ids
    middle: Ids
    suffix: Ids
    layout: Layout


class Fim:
    def __init__(self, settings: FimSettings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        *sentinels, end = map(tokenizer.find, FIM_ROLES)
        if None in sentinels:
            raise UserError("the tokenizer has no FIM tokens. Start a run that adds them, with model.init_from.")
        self._sentinels = np.array(sentinels, np.int32)[:, None]
        self.end_ids = np.array([] if end is None else [end], np.int32)
        """The token that ends a middle, unless that is EOS."""

    def check_tokenizer(self) -> None:
        if (spelt := self._spelt(self._tokenizer.without_prefix_space.encode(_AWKWARD))) != _AWKWARD:
            raise UserError(
                f"FIM needs a tokenizer that keeps every character, and this one turns {_AWKWARD!r} into "
                f"{spelt!r}. Use another; `blankverse tokenizer train` makes one."
            )

    def cut(self, texts: Sequence[str], draws: Float[np.ndarray, "texts 4"]) -> list[FimParts]:
        """No part gains a space, so that their tokens spell the text."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        cuts, layouts = self._chosen(sizes, draws)
        parts = [part for text, (a, b) in zip(texts, cuts, strict=True) for part in (text[:a], text[a:b], text[b:])]
        ids = self._tokenizer.without_prefix_space.encode_all(parts)
        return list(map(FimParts, ids[::3], ids[1::3], ids[2::3], layouts))

    def arrange(self, parts: FimParts) -> list[Ids]:
        """All but the end token. The middle is last."""
        return self._in_order(*parts)

    def prompt(self, prefix: str, suffix: str) -> Ids:
        """What comes before a middle: in PSM order, unless training had none of that."""
        layout: Layout = "psm" if self._settings.spm_share < 1 else self._settings.spm_layout
        before, after = self._tokenizer.encode(prefix), self._tokenizer.without_prefix_space.encode(suffix)
        return np.concatenate(self.arrange(FimParts(before, before[:0], after, layout)))

    def encode_documents(self, texts: Sequence[str]) -> list[Ids]:
        """A document's draws are a hash of its text, so they do not depend on the machine or the part that has it."""
        draws = _draws_from(hashlib.sha256(text.encode()).digest() for text in texts)
        is_cut = draws[:, 0] < (self._settings.fim_rate or 0)
        whole = iter(self._tokenizer.encode_all([text for text, cut in zip(texts, is_cut, strict=True) if not cut]))
        leads = {is_spaced: self._lead(" " * is_spaced + "a") for is_spaced in (False, True)}
        chosen = [leads[text.startswith(" ")] + text for text, cut in zip(texts, is_cut, strict=True) if cut]
        parts = iter(self.cut(chosen, draws[is_cut]))
        return [np.concatenate([*self.arrange(next(parts)), self.end_ids]) if cut else next(whole) for cut in is_cut]

    def encode_in_blocks(self, document: Document) -> Iterator[Ids]:
        """Yield the ids that `encode_documents` gives one document, in bounded memory."""
        hashed = hashlib.sha256()
        for chunk in iter_chunks(document):
            hashed.update(chunk.encode())
        draws = _draws_from([hashed.digest()])
        if draws[0, 0] >= (self._settings.fim_rate or 0):
            yield from (ids for ids, _ in encode_chunked(self._tokenizer, [iter_chunks(document)]))
            return
        lead = self._lead(" a" if next(iter_chunks(document)).startswith(" ") else "a")
        size = len(lead) + len(document)
        ((first, second),), (layout,) = self._chosen(np.array([size]), draws)
        for part in self._in_order(range(first), range(first, second), range(second, size), layout):
            if isinstance(part, range):
                chunks = _characters_in(part, itertools.chain([lead], iter_chunks(document)))
                yield from (ids for ids, _ in encode_chunked(self._tokenizer.without_prefix_space, [chunks]))
            else:
                yield part
        yield self.end_ids

    def _chosen(
        self, sizes: Int[np.ndarray, " texts"], draws: Float[np.ndarray, "texts 4"]
    ) -> tuple[list[list[int]], list[Layout]]:
        """Return the two cuts and the layout of each text."""
        cuts = np.sort((draws[:, 2:] * (sizes[:, None] + 1)).astype(np.int64)).tolist()
        is_spm = (draws[:, 1] < self._settings.spm_share).tolist()
        return cuts, [self._settings.spm_layout if one else "psm" for one in is_spm]

    def _in_order(self, prefix: Part, middle: Part, suffix: Part, layout: Layout) -> list[Part | Ids]:
        pre, suf, mid = self._sentinels
        if layout == "psm":
            return [pre, prefix, suf, suffix, mid, middle]
        if layout == "split":
            return [suf, suffix, pre, prefix, mid, middle]
        return [pre, suf, suffix, mid, prefix, middle]

    def _lead(self, start: str) -> str:
        """The space that some tokenizers put before a document, and of those some only if it has none."""
        return self._spelt(self._tokenizer.encode(start)).removesuffix(start)

    def _spelt(self, ids: Ids) -> str:
        return b"".join(self._tokenizer.token_bytes[index] for index in ids).decode(errors="replace")


def _draws_from(digests: Iterable[bytes]) -> Float[np.ndarray, "texts 4"]:
    return (np.frombuffer(b"".join(digests), "<u8").reshape(-1, DRAWS_PER_TEXT) >> 11) / 2**53


def _characters_in(span: range, chunks: Iterable[str]) -> Iterator[str]:
    start = 0
    for chunk in chunks:
        yield chunk[max(span.start - start, 0) : max(span.stop - start, 0)]
        start += len(chunk)
