"""Sweep the learning rate at two widths, under muP and under the standard parametrization.

    python benchmarks/mup_sweep.py 'BOOKS/*.txt'

Each run trains a two-layer Llama, and decays its learning rate to zero. The wider model has more heads of the same
width.
"""

import itertools
import json
import logging
import statistics
import time
from pathlib import Path

from studies import finished, parser

WIDTHS, HEAD_WIDTH = (32, 128), 16
POWERS = range(-9, -2)
"""The learning rates, as powers of 2."""
PARAMETRIZATIONS = {"standard": [], "muP": [f"mup.base_width={WIDTHS[0]}"]}
SETTINGS = ["model.preset=llama", "data.vocab_size=512", "data.seq_len=64", "data.holdout=0.02", "train.steps=400"]
SETTINGS += ["optimizer.schedule=linear", "optimizer.final_ratio=0", "optimizer.warmup=0.1"]
SETTINGS += ["eval.every=null", "eval.max_rows=512", "log.every=100", "checkpoint.every=null"]


def validation_loss(runs: Path, files: str, parametrization: str, width: int, power: int, seed: int) -> float:
    folder = runs / f"{parametrization}-{width}-{2.0**power}-{seed}"
    run = [f"run.dir={folder}", f"run.seed={seed}", f"data.files={files}", f"optimizer.learning_rate={2.0**power}"]
    model = [f"model.width={width}", f"model.heads={width // HEAD_WIDTH}", *PARAMETRIZATIONS[parametrization]]
    finished("gpt-tiny", *SETTINGS, *run, *model)
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("files", help="a glob of text files")
    arguments.add_argument("--seeds", type=int, default=1, help="the number of runs that each loss is the mean of")
    options = arguments.parse_args()
    logging.getLogger("blankverse").setLevel(logging.ERROR)
    print("| Parametrization | Width |", " | ".join(f"2^{power}" for power in POWERS), "| Best |")
    print(f"{'|---' * (len(POWERS) + 3)}|")
    for name, width in itertools.product(PARAMETRIZATIONS, WIDTHS):
        losses = {
            power: statistics.mean(
                validation_loss(options.runs, options.files, name, width, power, seed) for seed in range(options.seeds)
            )
            for power in POWERS
        }
        cells = " | ".join(f"{loss:.3f}" for loss in losses.values())
        print(f"| {name} | {width} | {cells} | 2^{min(losses, key=losses.__getitem__)} |", flush=True)
    print(f"\n{time.process_time() / 60:.0f} minutes of processor time")


if __name__ == "__main__":
    main()
