"""Word and character vocabularies, which are counted over a whole corpus. Rare entries map to the unknown token."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from blankverse.configs.data import Vocabulary
from blankverse.data_pipeline.readers.long_text import Document, iter_chunks
from blankverse.data_pipeline.tokenizers.json_model import JsonTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, Tokenizer
from blankverse.errors import UserError

LETTERS = " abcdefghijklmnopqrstuvwxyz"
"""Shannon's 27 symbols."""

_UNKNOWN = ROLES["unk"][0]
_FIRST_ROLES = {role: ROLES[role][0] for role in ("unk", "bos", "eos")}
_SPACE = "\u2581"
_BYTES = (_SPACE, *(f"<0x{byte:02X}>" for byte in range(256)))
# A word keeps the apostrophes and hyphens inside it. Any other punctuation mark is its own word.
_WORD_OR_MARK = r"\w+(?:['\u2019-]\w+)*|\S"
_COUNTER_BYTES, _COUNTER_BYTES_PER_TOKEN, _BYTES_PER_ENTRY = 2**27, 2**10, 100
_MAX_WORD_LENGTH, _CHARACTERS_PER_CHECK = 2**16, 2**20


def letters_normalizer() -> normalizers.Normalizer:
    """Return a normalizer that lowercases, drops accents and apostrophes, and maps other non-letters to one space."""
    dropped, others = Regex(r"[\p{M}'\u2019]"), Regex("[^a-z]+")
    steps = [normalizers.NFKD(), normalizers.Lowercase(), normalizers.Replace(dropped, "")]
    return normalizers.Sequence([*steps, normalizers.Replace(others, " ")])


def count_vocabulary(
    texts: Iterable[Document],
    kind: Vocabulary,
    vocab_size: int,
    special_tokens: Sequence[str],
    *,
    min_count: int = 1,
    lowercase: bool = False,
    options: tuple[str, str] = ("--vocab-size ", "--min-count "),
) -> Tokenizer:
    """Build a vocabulary in order of frequency, with at most `vocab_size` tokens including the special ones."""
    has_words = kind.startswith("words")
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.normalizer = letters_normalizer() if kind == "letters" else normalizers.Lowercase() if lowercase else None
    if kind == "words":
        pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    elif has_words:
        pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD_OR_MARK), "removed", invert=True)
    else:
        pipeline.decoder = decoders.Fuse()

    capacity = vocab_size - len(_FIRST_ROLES) - len(set(special_tokens) - {*_FIRST_ROLES, *_FIRST_ROLES.values()})
    if kind == "words-or-bytes":
        capacity -= len(_BYTES)
    if capacity < (len(LETTERS) if kind == "letters" else 1):
        raise UserError(
            f"{options[0]}{vocab_size} is too small: bytes and special tokens take {vocab_size - capacity}. Raise it."
        )
    if kind == "letters":
        kept = list(LETTERS)
    else:
        counts = _count_pieces(pipeline, texts, max(_COUNTER_BYTES, _COUNTER_BYTES_PER_TOKEN * vocab_size))
        # The text of a special token is an unknown word, so that a corpus cannot produce an objective's token.
        for token in (*special_tokens, *(text for candidates in ROLES.values() for text in candidates)):
            if token not in ROLES:
                counts.pop(token, None)
        frequent = (piece for piece in counts if counts[piece] >= min_count)
        kept = sorted(frequent, key=lambda piece: (-counts[piece], piece))[:capacity]
        if not kept:
            unit = "word" if has_words else "character"
            max_count = max(counts.values(), default=0)
            raise UserError(
                f"the vocabulary is empty: the most frequent {unit} occurs {max_count:,} time(s), fewer than "
                f"{options[1]}{min_count}. Lower that, or give more text."
            )
    if kind == "words-or-bytes":
        _add_byte_fallback(pipeline, kept)
    else:
        ids = {piece: index for index, piece in enumerate([_UNKNOWN, *kept])}
        # With no merges, BPE reads a character at a time, far faster than a splitter would.
        pipeline.model = models.WordLevel(ids, _UNKNOWN) if has_words else models.BPE(ids, [], unk_token=_UNKNOWN)
    pipeline.add_special_tokens(list(_FIRST_ROLES.values()))
    return JsonTokenizer.from_pipeline(pipeline, _FIRST_ROLES, {}).with_special(special_tokens)


def _add_byte_fallback(pipeline: tokenizers.Tokenizer, words: Sequence[str]) -> None:
    """Set up a word vocabulary in which any other word is encoded as a space followed by its bytes."""
    pieces = dict.fromkeys([_UNKNOWN, *(_SPACE + word for word in words if _SPACE not in word), *_BYTES])
    ids = {piece: index for index, piece in enumerate(pieces)}
    pipeline.model = models.BPE(ids, [], unk_token=_UNKNOWN, byte_fallback=True, ignore_merges=True)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pipeline.pre_tokenizer, pre_tokenizers.Metaspace(split=False)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    pipeline.decoder = decoders.Sequence(steps)


def _count_pieces(pipeline: tokenizers.Tokenizer, documents: Iterable[Document], max_bytes: int) -> Counter[str]:
    """Count words or characters. Whenever the counts outgrow `max_bytes`, drop the rarest (Mikolov et al., 2013)."""

    def pieces(text: str) -> Iterable[str]:
        text = text if pipeline.normalizer is None else pipeline.normalizer.normalize_str(text)
        if pipeline.pre_tokenizer is None:
            return text
        return [piece for piece, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)]

    counts: Counter[str] = Counter()
    for strings in _count_strings(documents, by_word=pipeline.pre_tokenizer is not None):
        for string, count in strings.items():
            for piece in pieces(string):
                counts[piece] += count
        while _estimate_bytes(counts) > max_bytes:
            counts = Counter(dict(counts.most_common(len(counts) // 2)))
    return counts


def _count_strings(documents: Iterable[Document], *, by_word: bool) -> Iterator[Counter[str]]:
    """Count characters or space-separated strings first, so that the slow library seldom sees a duplicate."""
    strings: Counter[str] = Counter()
    unchecked = 0
    for text in (text for document in documents for text in _cut_between_words(document)):
        strings.update(text.replace("\n", " ").split(" ") if by_word else text)
        if (unchecked := unchecked + len(text)) > _CHARACTERS_PER_CHECK:
            unchecked = 0
            if _estimate_bytes(strings) > _COUNTER_BYTES // 4:
                yield strings
                strings = Counter()
    yield strings


def _cut_between_words(document: Document) -> Iterator[str]:
    rest = ""
    for chunk in iter_chunks(document, _MAX_WORD_LENGTH):
        if rest:
            cut = max(rest.rfind(" "), rest.rfind("\n")) + 1 or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
        rest += chunk
    yield rest


def _estimate_bytes(counts: Counter[str]) -> int:
    return _BYTES_PER_ENTRY * len(counts) + 2 * sum(map(len, counts))
