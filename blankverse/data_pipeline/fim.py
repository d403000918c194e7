"""Fill in the middle (FIM): split a text at two character positions, and move the middle to the end.

Splitting between tokens would never teach a model to complete a word, so each part is tokenized separately and the
sentinels are inserted as ids. `prepare` applies this to whole documents, and the `fim` objective to the part of each
document that is in a row.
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
"""One draw decides whether a text is rearranged, one chooses its layout, and two choose the split points."""

_WHITESPACE_PROBE = "if Ab_c:\r\n\t  return  x \n\n"

Part = TypeVar("Part")


class FimSettings(Settings):
    """The settings of fill-in-the-middle training, which an objective's settings can extend.

    A rearranged text is PRE prefix SUF suffix MID middle (PSM), or has its suffix first (SPM). It ends with an end
    token.
    """

    fim_rate: Fraction | None = 0.5
    """The probability of rearranging a text. At 0 the tokenizer still gets the sentinels, and at `null` it does not."""
    spm_share: Annotated[Fraction, unless("objective.fim_rate", None)] = 0.5
    """The probability that a rearranged text starts with its suffix (SPM) rather than its prefix (PSM)."""
    spm_layout: Annotated[SpmLayout, unless("objective.fim_rate", None), unless("objective.spm_share", 0)] = "joined"
    """The SPM order: PRE SUF suffix MID prefix middle, or with `split`, SUF suffix PRE prefix MID middle."""
    fim_tokens: Annotated[FimFamily, unless("objective.fim_rate", None)] = "starcoder"
    """The model family whose sentinels are added, if the tokenizer has none from any of these families."""

    @property
    def sentinels(self) -> tuple[str, ...]:
        """The special tokens that these settings need in the tokenizer."""
        return () if self.fim_rate is None else FIM_TOKENS[self.fim_tokens]


class FimParts(NamedTuple):
    prefix: Ids
    middle: Ids
    suffix: Ids
    layout: Layout


class Fim:
    """Splits and rearranges texts with one tokenizer's sentinels."""

    def __init__(self, settings: FimSettings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        *sentinels, end = map(tokenizer.find, FIM_ROLES)
        if None in sentinels:
            raise UserError("the tokenizer has no FIM tokens. Start a run that adds them, with model.init_from.")
        self._sentinels = np.array(sentinels, np.int32)[:, None]
        self.end_ids = np.array([] if end is None else [end], np.int32)
        """The token that ends a middle. It is empty if EOS serves instead."""

    def check_tokenizer(self) -> None:
        """Raise a `UserError` if the tokenizer does not preserve every character, including whitespace."""
        if (
            decoded := self._decode(self._tokenizer.without_prefix_space.encode(_WHITESPACE_PROBE))
        ) != _WHITESPACE_PROBE:
            raise UserError(
                f"FIM needs a tokenizer that keeps every character, and this one turns {_WHITESPACE_PROBE!r} into "
                f"{decoded!r}. Use another; `blankverse tokenizer train` makes one."
            )

    def cut(self, texts: Sequence[str], draws: Float[np.ndarray, "texts 4"]) -> list[FimParts]:
        """Split and tokenize each text. No part gains a leading space, so the tokens decode to the original text."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        cuts, layouts = self._choose_splits(sizes, draws)
        parts = [part for text, (a, b) in zip(texts, cuts, strict=True) for part in (text[:a], text[a:b], text[b:])]
        ids = self._tokenizer.without_prefix_space.encode_all(parts)
        return list(map(FimParts, ids[::3], ids[1::3], ids[2::3], layouts))

    def arrange(self, parts: FimParts) -> list[Ids]:
        """Return the sentinels and parts in order, ending with the middle. The end token is not included."""
        return self._lay_out(*parts)

    def prompt(self, prefix: str, suffix: str) -> Ids:
        """Return the tokens that precede a middle: in PSM order, unless the model was trained only on SPM."""
        layout: Layout = "psm" if self._settings.spm_share < 1 else self._settings.spm_layout
        before, after = self._tokenizer.encode(prefix), self._tokenizer.without_prefix_space.encode(suffix)
        return np.concatenate(self.arrange(FimParts(before, before[:0], after, layout)))

    def encode_documents(self, texts: Sequence[str]) -> list[Ids]:
        """Encode documents, rearranging some. Draws come from a hash of the text, so any machine gives the same ids."""
        draws = _draws_from_digests(hashlib.sha256(text.encode()).digest() for text in texts)
        is_cut = draws[:, 0] < (self._settings.fim_rate or 0)
        whole = iter(self._tokenizer.encode_all([text for text, cut in zip(texts, is_cut, strict=True) if not cut]))
        leads = {False: self._leading_space("a"), True: self._leading_space(" a")}
        chosen = [leads[text.startswith(" ")] + text for text, cut in zip(texts, is_cut, strict=True) if cut]
        parts = iter(self.cut(chosen, draws[is_cut]))
        return [np.concatenate([*self.arrange(next(parts)), self.end_ids]) if cut else next(whole) for cut in is_cut]

    def encode_in_blocks(self, document: Document) -> Iterator[Ids]:
        """Yield the ids that `encode_documents` returns for one document, in bounded memory."""
        hasher = hashlib.sha256()
        for chunk in iter_chunks(document):
            hasher.update(chunk.encode())
        draws = _draws_from_digests([hasher.digest()])
        if draws[0, 0] >= (self._settings.fim_rate or 0):
            yield from (ids for ids, _ in encode_chunked(self._tokenizer, [iter_chunks(document)]))
            return
        lead = self._leading_space(" a" if next(iter_chunks(document)).startswith(" ") else "a")
        size = len(lead) + len(document)
        ((first, second),), (layout,) = self._choose_splits(np.array([size]), draws)
        for part in self._lay_out(range(first), range(first, second), range(second, size), layout):
            if isinstance(part, range):
                chunks = _slice_chunks(part, itertools.chain([lead], iter_chunks(document)))
                yield from (ids for ids, _ in encode_chunked(self._tokenizer.without_prefix_space, [chunks]))
            else:
                yield part
        yield self.end_ids

    def _choose_splits(
        self, sizes: Int[np.ndarray, " texts"], draws: Float[np.ndarray, "texts 4"]
    ) -> tuple[list[list[int]], list[Layout]]:
        """Return the two split points and the layout of each text."""
        cuts = np.sort((draws[:, 2:] * (sizes[:, None] + 1)).astype(np.int64)).tolist()
        is_spm = (draws[:, 1] < self._settings.spm_share).tolist()
        return cuts, [self._settings.spm_layout if spm else "psm" for spm in is_spm]

    def _lay_out(self, prefix: Part, middle: Part, suffix: Part, layout: Layout) -> list[Part | Ids]:
        pre, suf, mid = self._sentinels
        if layout == "psm":
            return [pre, prefix, suf, suffix, mid, middle]
        if layout == "split":
            return [suf, suffix, pre, prefix, mid, middle]
        return [pre, suf, suffix, mid, prefix, middle]

    def _leading_space(self, start: str) -> str:
        """Return the space, if any, that the tokenizer prepends to `start`. Some add one only if the text has none."""
        return self._decode(self._tokenizer.encode(start)).removesuffix(start)

    def _decode(self, ids: Ids) -> str:
        return b"".join(self._tokenizer.token_bytes[index] for index in ids).decode(errors="replace")


def _draws_from_digests(digests: Iterable[bytes]) -> Float[np.ndarray, "texts 4"]:
    return (np.frombuffer(b"".join(digests), "<u8").reshape(-1, DRAWS_PER_TEXT) >> 11) / 2**53


def _slice_chunks(span: range, chunks: Iterable[str]) -> Iterator[str]:
    start = 0
    for chunk in chunks:
        yield chunk[max(span.start - start, 0) : max(span.stop - start, 0)]
        start += len(chunk)
