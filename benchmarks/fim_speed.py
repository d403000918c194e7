"""Measure the loader's FIM overhead on one core, relative to the tokenizer's time on the same text.

    python benchmarks/fim_speed.py [TOKENIZER ...] [--pairs 5]

The overhead is the extra time over a causal LM batch of the built-in source code: decoding, splitting, encoding,
truncating and packing. The tokenizer's time is only its library's fastest batch call on the same pieces.
"""

import argparse
import os
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable
from unittest import mock

from input_pipeline import ROWS, VOCABULARY
from measuring import describe_machine, run, spread


def seconds(work: Callable[[], object], times: int = 3) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def report(name: str, tokenizer: str, length: int, pairs: int) -> None:
    import numpy as np

    import blankverse
    from blankverse.objectives.causal.host import CausalHost
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    config = blankverse.load_config("fim-tiny", [f"data.tokenizer={tokenizer}", f"data.seq_len={length}"])
    inputs = open_inputs(Objective.of(config), None)
    windows, host, own = inputs.loader.train_rows[""], inputs.host, inputs.tokenizer.without_prefix_space
    rows = windows.read(np.linspace(0, len(windows) - 1, ROWS, dtype=int), np.arange(ROWS), 0)
    with mock.patch.object(own, "encode_all", wraps=own.encode_all) as encode:
        dropped = host.make_batch(rows).counters["dropped_tokens"] / rows.is_text.sum()
    parts = encode.call_args.args[0]

    def bare() -> object:
        if hasattr(own, "_processor"):
            return own._processor.encode(parts, return_type="numpy")
        return own._pipeline.encode_batch_fast(parts, add_special_tokens=False)

    sides = (lambda: host.make_batch(rows), lambda: CausalHost.make_batch(host, rows), bare)
    trials = [list(map(seconds, sides)) for _ in range(pairs)]
    speed = ROWS * length / statistics.median(fim for fim, *_ in trials) / 1e6
    ratio = spread([(fim - causal) / encoding for fim, causal, encoding in trials], "x")
    print(f"| {name} | {length:,} | {ratio} | {speed:.1f} | {dropped:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizers", nargs="*", help="default: a bpe and a byte-bpe, trained on that code")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(describe_machine(("numpy", "sentencepiece", "tokenizers")), "on one core\n", sep="; ")
    print(f"| Tokenizer | Row | FIM over the tokenizer | Million tokens a second | Dropped |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizers = {name: name for name in arguments.tokenizers} or {
            kind: f"{scratch}/{kind}" for kind in ("bpe", "byte-bpe")
        }
        for name, folder in tokenizers.items():
            if name != folder:
                code = f"{sysconfig.get_path('stdlib')}/*.py"
                run(
                    "-m",
                    "blankverse",
                    "tokenizer",
                    "train",
                    code,
                    f"--vocab-size={VOCABULARY}",
                    f"--kind={name}",
                    f"--out={folder}",
                )
            for length in (128, 2048):
                report(name, folder, length, arguments.pairs)


if __name__ == "__main__":
    main()
