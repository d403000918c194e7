"""Finding, for each token of a new vocabulary, the tokens of an old one that stand for the same text."""

from collections.abc import Mapping

from blankverse.data_pipeline.tokenizers.tokenizer import ROLES, Tokenizer


def keeps_ids(old: Tokenizer, new: Tokenizer) -> bool:
    """Return whether every token of `old` has the same id in `new`."""
    return new.pieces()[: len(old)] == old.pieces()


def match_tokens(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """Return the old ids for each new id: one for a shared token, and otherwise its pieces, if all are known.

    Tokens are compared by their bytes in running text, so WordPiece's `##ing`, SentencePiece's `ing` and byte-level
    BPE's `ing` are one token, and so are `the`, `▁the` and `Ġthe`.
    """
    matches = [[index] for index in range(len(old))] if keeps_ids(old, new) else []
    old_texts, new_texts = old.token_bytes_in_text, new.token_bytes_in_text
    # Where a byte's own piece and a character have the same text, the later one, the character, is the one in use.
    by_text = {old_texts[index]: index for index in old.ordinary_ids.tolist()}
    # A token with several roles is matched as EOS, the only one that a decoder predicts.
    roles = {new.find(role): old.find(role) for role in (*ROLES, "eos") if old.find(role) is not None}
    special = {index: old.special.get(text, roles.get(index)) for text, index in new.special.items()}
    for index in range(len(matches), len(new)):
        if index in special:
            matches.append([match for match in [special[index]] if match is not None])
        elif (text := new_texts[index]) in by_text:
            matches.append([by_text[text]])
        else:
            matches.append(_find_pieces(text, old, by_text))
    return matches


def _find_pieces(text: bytes, old: Tokenizer, by_text: Mapping[bytes, int]) -> list[int]:
    """Return the old tokenizer's encoding if it spells the text, or else any tokens that do, or else that encoding."""
    decoded = text.decode(errors="ignore")
    encodings = [one.encode(decoded).tolist() for one in (old.without_prefix_space, old)]
    for ids in encodings:
        if b"".join(old.token_bytes_in_text[index] for index in ids) == text:
            return ids
    # A part of a word or of a character cannot always be encoded alone.
    return _match_longest(text, by_text) or ([] if old.find("unk") in encodings[0] else encodings[0])


def _match_longest(text: bytes, by_text: Mapping[bytes, int]) -> list[int]:
    ids = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in by_text), None)
        if size is None:
            return []
        ids.append(by_text[text[:size]])
        text = text[size:]
    return ids
