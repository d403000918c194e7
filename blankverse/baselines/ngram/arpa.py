"""The ARPA format, which KenLM and SRILM read."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blankverse.baselines.ngram.model import Ngrams
from blankverse.baselines.vocabulary import words_of

_NEVER = -99.0
_LINES_A_WRITE = 2**18


def write_arpa(model: Ngrams, path: Path) -> None:
    tokenizer, base = model.tokenizer, model.start + 1
    words, eos, unknown = [*words_of(tokenizer), "<s>"], tokenizer["eos"], tokenizer.find("unk")
    words[eos] = "</s>"
    has_unknown = unknown not in (None, eos)
    if unknown is not None and has_unknown:
        words[unknown] = "<unk>"
    listed = np.append(np.flatnonzero(np.isfinite(model.orders[0].log_chances[: model.start])), model.start)
    # KenLM refuses a model that has no section of bigrams.
    sizes = [len(listed), *([len(order.keys) - 1 for order in model.orders[1:]] or [0])]
    spelt = pa.array(words)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={size + (n == 1 and not has_unknown)}\n" for n, size in enumerate(sizes, 1))
        for n, size in enumerate(sizes, 1):
            file.write(f"\n\\{n}-grams:\n" + f"{_NEVER:g}\t<unk>\n" * (n == 1 and not has_unknown))
            for first in range(0, size, _LINES_A_WRITE):
                places = np.arange(first, min(first + _LINES_A_WRITE, size))
                places = histories = listed[places] if n == 1 else places
                columns: list[pa.Array] = []
                for order in reversed(model.orders[:n]):
                    histories, ids = np.divmod(order.keys[histories], base)
                    columns.insert(0, spelt.take(ids))
                own = model.orders[n - 1]
                fields = [_in_tens(own.log_chances[places]), pc.binary_join_element_wise(*columns, " ")]
                fields += [_in_tens(own.log_backoffs[places])] if n < len(model.orders) else []
                file.write("\n".join(pc.binary_join_element_wise(*fields, "\t").to_pylist()) + "\n")
        file.write("\n\\end\\\n")


def _in_tens(logs: np.ndarray) -> pa.Array:
    return pa.array(np.maximum(logs / np.float32(math.log(10)), np.float32(_NEVER))).cast(pa.string())
