"""Tokens as the words of a file in which spaces part the fields."""

import re

from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer

_UNSAFE = re.compile(r"[\s\x00-\x1f]")


def words_of(tokenizer: Tokenizer) -> list[str]:
    """A space or a control character is spelt by its code, as in <U+0020>."""
    return [_UNSAFE.sub(lambda found: f"<U+{ord(found[0]):04X}>", piece) for piece in tokenizer.pieces()]
