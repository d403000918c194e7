"""Measure the time and memory to resume at step 1,000,000, on a small store and on a trillion-token store.

    python benchmarks/large_store.py [--megatron] [--trials 5] [--scratch DIR]

The large store has 250,000 parts, each a link to the small store's one part of 4,000 documents and 4 million tokens.
`--megatron` adds one sparse pair of the same size, whose index takes 8 GB of disk.
"""

import argparse
import dataclasses
import json
import statistics
import struct
import tempfile
import time
from pathlib import Path

from measuring import describe_machine, run

PARTS, DOCUMENTS, TOKENS = 250_000, 4000, 4_000_000
STEP = 1_000_000
JOB = ["gpt-tiny", "data.seq_len=512", "model.width=32", "train.batch_size=32", "eval.max_rows=32", "log.every=1"]


def make_stores(folder: Path, megatron: bool) -> None:
    import numpy as np

    from blankverse.data_pipeline.stores.manifest import PARTS as PARTS_FOLDER
    from blankverse.data_pipeline.stores.manifest import Manifest, PartWriter, StoreContents, part_name
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.storage.folders import Folder

    rng, tokenizer = np.random.default_rng(0), read_tokenizer(folder / "tokenizer")
    cuts = np.sort(rng.choice(TOKENS - 1, DOCUMENTS - 1, replace=False) + 1)
    part = PartWriter(len(tokenizer))
    part.add(np.split(rng.choice(tokenizer.ordinary_ids, TOKENS), cuts))
    receipt = part.write(Folder(f"{folder}/small"), 0, 0, is_last=True)
    Manifest(Folder(f"{folder}/small"), "small", len(tokenizer), part.contents).write([receipt], tokenizer)

    (folder / "large" / PARTS_FOLDER).mkdir(parents=True)
    for index in range(PARTS):
        for suffix in (".bin", ".idx", ".sentences", ".checksums"):
            Path(f"{folder}/large/{part_name(0, index)}{suffix}").symlink_to(
                f"{folder}/small/{part_name(0, 0)}{suffix}"
            )
    receipts = [dataclasses.replace(receipt, index=index) for index in range(PARTS)]
    whole = StoreContents(PARTS * DOCUMENTS, PARTS * TOKENS)
    Manifest(Folder(f"{folder}/large"), "large", len(tokenizer), whole).write(receipts, tokenizer)
    if not megatron:
        return

    with (folder / "megatron.idx").open("wb") as index, (folder / "megatron.bin").open("wb") as ids:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, whole.documents, whole.documents + 1))
        # Only the last length and the last document index are read, so the rest of those arrays stays sparse.
        index.seek(4 * (whole.documents - 1), 1)
        index.write(struct.pack("<i", 1000))
        end = 0
        for _ in range(1000):
            lengths = 2 + rng.geometric(
                1 / 998, whole.documents // 1000
            )  # The zeros are read as a special token at each end.
            pointers = 2 * (end + np.cumsum(lengths) - lengths)
            index.write(pointers.astype("<i8").tobytes())
            end += int(lengths.sum())
        index.seek(8 * whole.documents, 1)
        index.write(struct.pack("<q", whole.documents))
        ids.truncate(int(pointers[-1]) + 2 * 1000)


def time_loader(overrides: list[str]) -> None:
    import grain  # noqa: F401  Imported before the clock starts.

    import blankverse
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    objective = Objective.of(blankverse.load_config(JOB[0], [*JOB[1:], *overrides, "train.batch_size=256"]))
    start = time.perf_counter()
    loader = open_inputs(objective, None).loader
    loader.batch(STEP + 1)
    first = time.perf_counter()
    tokens = sum(int((loader.batch(STEP + step).arrays["segments"] > 0).sum()) for step in range(2, 102))
    store = loader.stores[""]
    print(json.dumps([first - start, tokens / (time.perf_counter() - first), store.num_tokens, store.num_documents]))


def measure(folder: Path, name: str, trials: int) -> str:
    data = [f"data.files={folder / name}", f"data.tokenizer={folder}/tokenizer"]
    job = ["-m", "blankverse", "train", *JOB, *data, f"run.dir={folder}/{name}-run", "optimizer.schedule=inverse_sqrt"]
    run(*job, "train.steps=1")
    # The step determines the data position, so renaming the checkpoint fast-forwards the run.
    (folder / f"{name}-run/checkpoints/1").rename(folder / f"{name}-run/checkpoints/{STEP}")
    rows = []
    for trial in range(1, trials + 1):
        start = time.perf_counter()
        output, peak = run(*job, f"train.steps={STEP + trial}")
        seconds = time.perf_counter() - start
        assert f"from step {STEP + trial - 1}" in output
        rows.append((seconds, peak, *json.loads(run(__file__, "--time-loader", *data)[0])))
    seconds, peak, first, speed, tokens, documents = (statistics.median(column) for column in zip(*rows, strict=True))
    cells = [f"{tokens:.1e}", f"{documents:.0e}", f"{first * 1e3:.0f} ms", f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB"]
    return f"| {name} | {' | '.join(cells)} | {speed / 1e6:.1f}M |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megatron", action="store_true")
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--scratch", help="where to put the stores and the runs")
    parser.add_argument("--make-stores", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--time-loader", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # Each stage runs in a subprocess, because a child's peak memory starts from its parent's.
    if arguments.make_stores:
        return make_stores(arguments.make_stores, arguments.megatron)
    if arguments.time_loader:
        return time_loader(arguments.time_loader)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        folder = Path(scratch).resolve()
        text = str(Path(json.__file__).parent)
        run("-m", "blankverse", "tokenizer", "train", text, "--vocab-size", "1000", "--out", f"{folder}/tokenizer")
        run(__file__, "--make-stores", str(folder), *["--megatron"] * arguments.megatron)
        print(describe_machine(("jax", "tensorstore")), f"median of {arguments.trials}\n", sep="; ")
        print("| Store | Tokens | Documents | First batch | Resume, step and save | Peak memory | Tokens a second |")
        print("|---|---|---|---|---|---|---|")
        for name in ("small", "large", *["megatron"] * arguments.megatron):
            print(measure(folder, name, arguments.trials), flush=True)
    return None


if __name__ == "__main__":
    main()
