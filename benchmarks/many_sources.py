"""Measure the start-up and the cost per step of a mixture of 1,833 sources, beside one of three.

    python benchmarks/many_sources.py [--trials 3] [--scratch DIR]

The sources are synthetic token stores whose sizes span a factor of 100, and both mixtures have the same total size.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from measuring import describe_machine, run, train

MANY, FEW, SMALLEST, LARGEST, DOCUMENT_TOKENS = 1833, 3, 5_000, 500_000, 500
RECIPE = "modernbert-tiny"
HOST_ROWS, BATCH, LENGTH, TIMED_BATCHES = 288, 4608, 1024, 20
"""One of 16 hosts, in mmBERT's first phase."""


def make_stores(folder: Path) -> None:
    import numpy as np

    from blankverse.data_pipeline.stores.manifest import Manifest, PartWriter
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.storage.folders import Folder

    rng, tokenizer = np.random.default_rng(0), read_tokenizer(folder / "tokenizer")
    many = np.geomspace(SMALLEST, LARGEST, MANY).astype(int)
    for sizes in (many, [many.sum() // FEW] * FEW):
        for index, size in enumerate(sizes):
            store, part = Folder(f"{folder}/{len(sizes)}/source-{index}"), PartWriter(len(tokenizer))
            part.add(np.array_split(rng.choice(tokenizer.ordinary_ids, size), size // DOCUMENT_TOKENS))
            metadata = part.write(store, 0, 0, is_last=True)
            Manifest(store, "synthetic", len(tokenizer), part.contents).write([metadata], tokenizer)


def time_loader(overrides: list[str]) -> None:
    import blankverse
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    start = time.perf_counter()
    config = blankverse.load_config(RECIPE, [*overrides, f"train.batch_size={BATCH}", f"data.seq_len={LENGTH}"])
    batches = open_inputs(Objective.of(config), None).loader.training(1, 10**6, slice(HOST_ROWS))
    opened, seconds = time.perf_counter() - start, []
    # The first pass fills the read-ahead cache.
    for index in 2 * list(range(TIMED_BATCHES)):
        start = time.perf_counter()
        batches[index]
        seconds.append(time.perf_counter() - start)
    print(json.dumps([opened, statistics.median(seconds[TIMED_BATCHES:])]))


def measure(folder: Path, count: int) -> list[float]:
    data = [f"data.sources.*.files={folder}/{count}/*", "data.size_exponent=0.3"]
    metrics, _ = train(RECIPE, [*data, "train.steps=40", "eval.max_rows=32", "log.every=5"])
    return [*json.loads(run(__file__, "--time-loader", *data)[0]), metrics["step_seconds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="a folder in which to keep the stores")
    parser.add_argument("--time-loader", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time_loader:
        time_loader(arguments.time_loader)
        return
    print(describe_machine(("jax",)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.scratch or Path(scratch)
        if not (folder / str(FEW)).exists():
            text = str(Path(json.__file__).parents[1] / "[a-m]*.py")
            run("-m", "blankverse", "tokenizer", "train", text, "--vocab-size", "8192", "--out", f"{folder}/tokenizer")
            make_stores(folder)
        trials = [[measure(folder, count) for count in (FEW, MANY)] for _ in range(arguments.trials)]
    print("| Sources | Loading the config and opening the data | One host's batch | Training step |\n|---|---|---|---|")
    for count, rows in zip((FEW, MANY), zip(*trials, strict=True), strict=True):
        opened, batch, step = map(statistics.median, zip(*rows, strict=True))
        print(f"| {count:,} | {opened:.1f} s | {batch * 1e3:.0f} ms | {step * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
