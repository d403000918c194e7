"""A vocabulary as words that can be written to a file with whitespace-separated fields."""

import re

from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer

_UNSAFE = re.compile(r"[\s\x00-\x1f]")


def escape_words(tokenizer: Tokenizer) -> list[str]:
    """Return each token's text, with whitespace and control characters replaced by their codes, as in <U+0020>."""
    return [_UNSAFE.sub(lambda found: f"<U+{ord(found[0]):04X}>", piece) for piece in tokenizer.pieces()]
