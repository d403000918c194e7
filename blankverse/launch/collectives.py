"""Reading the collectives of a compiled program."""

import math
import re
from collections import Counter

_COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?P<start>-start)?\((?:.*?channel_id=(?P<channel>\d+))?"
)
_SHARD_MAP_CHANNEL = "1"  # JAX gives it to every collective that it writes itself.
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\]")


def count_collectives(program: str) -> dict[str, dict[str, int]]:
    """For each kind, count the program's collectives and the bytes that they give one device. A loop counts once."""
    counts, sizes = Counter[str](), Counter[str]()
    seen: set[tuple[str, str]] = set()
    # On a TPU, a reduce-scatter is an all-reduce and a slice inside a fusion of this name.
    for computation in re.split(r"\n(?=\S.*\{\n)", program):
        is_scatter = computation.lstrip("%").startswith("all-reduce-scatter")
        for match in _COLLECTIVE.finditer(computation):
            # One that overlaps with computation is repeated in each fusion that carries it on.
            identity = match["channel"], match["result"].partition("{")[0]
            if match["channel"] not in (None, _SHARD_MAP_CHANNEL) and identity in seen:
                continue
            seen.add(identity)
            kind = "reduce-scatter" if is_scatter else match["kind"]
            arrays = _ARRAY.findall(match["result"])
            # A start's result lists its operands too, except in an all-reduce's older form. Scalar flags may follow.
            if match["start"] and (kind != "all-reduce" or match["result"].startswith("((")):
                arrays = arrays[:-2] if match["result"].count("u32[]") == 2 else arrays
                arrays = arrays[len(arrays) // 2 :]
            counts[kind] += 1
            sizes[kind] += sum(
                int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays
            )
    return {kind: {"count": counts[kind], "bytes": sizes[kind]} for kind in sorted(counts)}
