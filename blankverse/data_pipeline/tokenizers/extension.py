"""Adding tokens to a tokenizer, learned from a new corpus, while every old token keeps its id.

New characters come first. The rest are learned by BPE over the tokens that the tokenizer already gives, so each new
token joins old ones, and no word gets more tokens than it had.
"""

import itertools
import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from blankverse.data_pipeline.tokenizers.json_model import BYTE_PIECE, JsonTokenizer
from blankverse.data_pipeline.tokenizers.sentencepiece_model import SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer, batch_texts
from blankverse.errors import UserError

# Characters rarer than this, all together, are left to byte fallback or the unknown token.
_UNCOVERED_SHARE = 0.0005
# The BPE trainer reads text, so token id i is spelled as the character at this code point plus i.
_FIRST_SYMBOL = 0x10000
# A unigram model prefers a new piece to its parts by this margin, which is too small to change any other choice.
_UNIGRAM_BONUS = 0.01


class Addition(NamedTuple):
    """A piece, and the two pieces that it joins. A new character has no parts."""

    piece: str
    parts: tuple[str, ...] = ()


def extend_tokenizer(tokenizer: Tokenizer, passages: Sequence[str], count: int) -> Tokenizer:
    """Return the tokenizer with up to `count` more tokens. There are fewer if the passages repeat too few."""
    if tokenizer.has_whole_words or _find_kind(tokenizer) not in ("BPE", "Unigram", "WordPiece"):
        raise UserError("only a BPE, unigram or WordPiece tokenizer can be extended. Train a new one instead.")
    characters = [Addition(piece) for piece in _find_missing_characters(tokenizer, passages)[: -(-count // 2)]]
    tokenizer = _append(tokenizer, characters)
    return _append(tokenizer, list(_learn_merges(tokenizer, passages, count - len(characters))))


def _find_kind(tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer, SentencePieceTokenizer):
        spec = tokenizer.proto.trainer_spec
        return {spec.BPE: "BPE", spec.UNIGRAM: "Unigram"}.get(spec.model_type, "other")
    assert isinstance(tokenizer, JsonTokenizer)
    return type(tokenizer.pipeline().model).__name__


def _continuation_mark(tokenizer: Tokenizer) -> str:
    """Return the prefix of a piece that continues a word, such as WordPiece's ##."""
    model = tokenizer.pipeline().model if isinstance(tokenizer, JsonTokenizer) else None
    return getattr(model, "continuing_subword_prefix", None) or ""


def _find_missing_characters(tokenizer: Tokenizer, passages: Sequence[str]) -> list[str]:
    """Return the pieces that the common characters lack, the most frequent first."""
    if isinstance(tokenizer, JsonTokenizer) and tokenizer.is_byte_level():
        return []
    counts = Counter(itertools.chain.from_iterable(tokenizer.normalize(passages)))
    known, marks = set(tokenizer.pieces()), dict.fromkeys(("", _continuation_mark(tokenizer)))
    missing, uncovered = list[str](), counts.total()
    limit = _UNCOVERED_SHARE * uncovered
    for character, occurrences in counts.most_common():
        if uncovered > limit and character.isprintable() and not character.isspace():
            missing += [mark + character for mark in marks if mark + character not in known]
        uncovered -= occurrences
    return missing


def _learn_merges(tokenizer: Tokenizer, passages: Sequence[str], count: int) -> Iterator[Addition]:
    """Yield merges, the most frequent first, until `count` of them have made a piece that is new."""
    words = list(_spell_words(tokenizer, passages))
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    # Twice as many, since a merge may give a piece that the vocabulary already has.
    size = len(set().union(*words)) + 2 * count
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False)
    learner.train_from_iterator(words, trainer)

    pieces, mark = tokenizer.pieces(), _continuation_mark(tokenizer)
    known, goal = set(pieces), len(set(pieces)) + count

    def join(symbols: str) -> str:
        first, *others = (pieces[ord(symbol) - _FIRST_SYMBOL] for symbol in symbols)
        return first + "".join(piece.removeprefix(mark) for piece in others)

    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        if len(known) < goal:
            known.add(piece := join(left + right))
            yield Addition(piece, (join(left), join(right)))


def _spell_words(tokenizer: Tokenizer, passages: Sequence[str]) -> Iterator[str]:
    """Yield each passage with a symbol for each token, and a space wherever a merge is not allowed."""
    is_byte_level = isinstance(tokenizer, JsonTokenizer) and tokenizer.is_byte_level()
    reserved, pieces = tokenizer.reserved_ids, tokenizer.pieces()

    def spell(index: int, text: bytes) -> str:
        if index in reserved or BYTE_PIECE.fullmatch(pieces[index]) or not _is_word_part(text, is_byte_level):
            return " "
        symbol = chr(_FIRST_SYMBOL + index)
        return f" {symbol}" if text.startswith(b" ") else symbol

    symbols = list(itertools.starmap(spell, enumerate(tokenizer.token_bytes_in_text)))
    for batch in batch_texts(passages):
        for words in tokenizer.encode_words(batch):
            yield " ".join("".join(map(symbols.__getitem__, word)) for word in words)


def _is_word_part(text: bytes, is_byte_level: bool) -> bool:
    """Return whether a token is letters, perhaps after a space. Digits and punctuation are never joined."""
    letters = text.removeprefix(b" ").decode(errors="ignore" if is_byte_level else "replace")
    return all(unicodedata.category(letter)[0] in "LM" for letter in letters)


def _append(tokenizer: Tokenizer, additions: Sequence[Addition]) -> Tokenizer:
    if not additions:
        return tokenizer
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _append_to_sentencepiece(tokenizer, additions)
    assert isinstance(tokenizer, JsonTokenizer)
    config = json.loads(tokenizer.text)
    _append_to_json(config["model"], tokenizer.pieces(), additions)
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(config))
    return JsonTokenizer.from_pipeline(pipeline, tokenizer.roles, tokenizer.settings)


def _append_to_sentencepiece(tokenizer: SentencePieceTokenizer, additions: Sequence[Addition]) -> Tokenizer:
    proto = ModelProto.FromString(tokenizer.model)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    new = _score_pieces(scores, additions)
    if _find_kind(tokenizer) == "BPE":  # A piece's score is its merge's priority.
        lowest = min(scores.values())
        new = {piece: lowest - rank for rank, piece in enumerate(new, 1)}
    for piece, score in new.items():
        proto.pieces.add(piece=piece, score=score)
    return SentencePieceTokenizer(proto.SerializeToString()).with_settings(tokenizer.settings)


def _append_to_json(model: dict[str, Any], pieces: Sequence[str], additions: Sequence[Addition]) -> None:
    """Extend the `model` of a tokenizer.json. Its added tokens join the vocabulary, or their ids would move up."""
    if model["type"] == "Unigram":
        lowest = min(score for _, score in model["vocab"])
        model["vocab"] += [[piece, lowest] for piece in pieces[len(model["vocab"]) :]]
        model["vocab"] += _score_pieces(dict(model["vocab"]), additions).items()
        return
    vocab = model["vocab"] = {piece: index for index, piece in enumerate(pieces) if piece}
    new = dict.fromkeys(piece for piece, _ in additions if piece not in vocab)
    vocab.update(zip(new, itertools.count(len(pieces))))
    if model["type"] == "BPE":
        merges = [*map(tuple, model["merges"]), *(parts for _, parts in additions if parts)]
        model["merges"] = list(dict.fromkeys(merges))


def _score_pieces(scores: Mapping[str, float], additions: Sequence[Addition]) -> dict[str, float]:
    """Return a unigram model's log-probability for each addition that it lacks."""
    lowest, known = min(scores.values()), dict(scores)
    for piece, parts in additions:
        known.setdefault(piece, sum(map(known.__getitem__, parts)) + _UNIGRAM_BONUS if parts else lowest)
    return {piece: score for piece, score in known.items() if piece not in scores}
