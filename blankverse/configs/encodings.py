"""The names that `data.encoding` accepts."""

import codecs

import webencodings


def encoding_named(name: str) -> webencodings.Encoding:
    """Resolve a web label or a Python codec's name, as a browser would where it can. Raise `LookupError` otherwise."""
    encoding = webencodings.lookup(name) or webencodings.lookup(codecs.lookup(name).name)
    # Browsers turn a file in ISO-2022-KR and the like into one U+FFFD.
    if encoding is not None and encoding.name != "replacement":
        return encoding
    "".encode(name)  # Raises for codecs such as base64, which do not encode text.
    return webencodings.Encoding(name, codecs.lookup(name))
