"""The ARPA format, which KenLM and SRILM read."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.vocabulary import escape_words

_LOG_ZERO = -99.0
_LINES_PER_WRITE = 2**18


def write_arpa(model: Ngrams, path: Path) -> None:
    tokenizer, base = model.tokenizer, model.start + 1
    words, eos, unknown = [*escape_words(tokenizer), "<s>"], tokenizer["eos"], tokenizer.find("unk")
    words[eos] = "</s>"
    has_unknown = unknown not in (None, eos)
    if unknown is not None and has_unknown:
        words[unknown] = "<unk>"
    unigrams = np.append(np.flatnonzero(np.isfinite(model.orders[0].log_probs[: model.start])), model.start)
    # KenLM refuses a model that has no section of bigrams.
    sizes = [len(unigrams), *([len(order.keys) - 1 for order in model.orders[1:]] or [0])]
    word_array = pa.array(words)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={size + (n == 1 and not has_unknown)}\n" for n, size in enumerate(sizes, 1))
        for n, size in enumerate(sizes, 1):
            file.write(f"\n\\{n}-grams:\n")
            if n == 1 and not has_unknown:
                file.write(f"{_LOG_ZERO:g}\t<unk>\n")
            for first in range(0, size, _LINES_PER_WRITE):
                indices = np.arange(first, min(first + _LINES_PER_WRITE, size))
                indices = histories = unigrams[indices] if n == 1 else indices
                columns: list[pa.Array] = []
                for order in reversed(model.orders[:n]):
                    histories, ids = np.divmod(order.keys[histories], base)
                    columns.insert(0, word_array.take(ids))
                table = model.orders[n - 1]
                fields = [_format_log10(table.log_probs[indices]), pc.binary_join_element_wise(*columns, " ")]
                if n < len(model.orders):
                    fields.append(_format_log10(table.log_backoffs[indices]))
                file.write("\n".join(pc.binary_join_element_wise(*fields, "\t").to_pylist()) + "\n")
        file.write("\n\\end\\\n")


def _format_log10(logs: np.ndarray) -> pa.Array:
    return pa.array(np.maximum(logs / np.float32(math.log(10)), np.float32(_LOG_ZERO))).cast(pa.string())
