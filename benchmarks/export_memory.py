"""Measure the peak memory of `blankverse export` on a run with the shape of Llama 3.2 1B and random weights.

    python benchmarks/export_memory.py [--scratch DIR]

Creating the run takes about 16 GiB of memory and 10 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import describe_machine, run

MODEL = {"width": 2048, "layers": 16, "heads": 32, "kv_heads": 8, "ffn_width": 8192, "tied_head": "true"}
JOB = ["model.min_vocab_size=128256", "model.scan=true", "optimizer.name=adafactor", "data.holdout=0"]
ONE_SMALL_STEP = ["train.steps=1", "train.batch_size=1", "data.seq_len=8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", help="where to put the run and its exports")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().scratch) as folder:
        shape = [f"model.{key}={value}" for key, value in MODEL.items()]
        run("-m", "blankverse", "train", "llama-tiny", *shape, *JOB, *ONE_SMALL_STEP, f"run.dir={folder}/run")
        print(
            describe_machine(),
            "| `--dtype` | `--shard-size` | Weights | Largest file | Peak memory |",
            sep="\n\n",
        )
        print("|---|---|---|---|---|")
        for dtype, shard_size in (("float32", "2GB"), ("bfloat16", "600MB")):
            options = ["--dtype", dtype, "--shard-size", shard_size, "--overwrite", "--no-verify"]
            _, peak = run("-m", "blankverse", "export", f"{folder}/run", "--out", f"{folder}/out", *options)
            files = [path.stat().st_size for path in Path(folder, "out").glob("*.safetensors")]
            sizes = " | ".join(f"{size / 1e9:.2f} GB" for size in (sum(files), max(files), peak))
            print(f"| `{dtype}` | `{shard_size}` | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
