"""Compare block shuffling with a full shuffle on whole books, by mixing and by a small model's loss.

    python benchmarks/shuffle_study.py FILES... [--seeds 3] [--steps 600] [--runs DIR]

The corpus is far too small for 8,192 open blocks, so their number is scaled down with the batch. The largest recipes
have one open block per row of the batch.
"""

import logging
import statistics

import numpy as np
from measuring import describe_machine, read_lines
from studies import finished, parser

import blankverse
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import open_inputs

RECIPE, BATCH, BLOCK_ROWS = "gpt-tiny", 16, 32
ORDERS = {"full shuffle": None, "32 batches": 32 * BATCH, "1 batch": BATCH}
"""By name, the number of open blocks."""


def dispersion(settings: list[str], steps: int) -> float:
    """Return Pearson's chi-squared of the rows per document in `steps` batches, relative to a uniform shuffle."""
    config = blankverse.load_config(RECIPE, settings)
    loader = open_inputs(Objective.of(config), None).loader
    size, stride = len(loader.train_rows[""]), loader.train_rows[""].stride
    ends = np.cumsum([len(ids) for ids in loader.stores[""]]) // stride
    documents = np.unique(np.searchsorted(ends, np.arange(size)), return_inverse=True)[1]
    shares, rows = np.bincount(documents) / size, steps * BATCH
    cursors = (size * np.arange(100)[:, None] + np.arange(size // rows * rows)).ravel()
    groups = documents[loader.orders[""].indices(cursors, size, config.run.seed)].reshape(-1, rows)
    counts = (groups[..., None] == np.arange(len(shares))).sum(axis=1)
    expected = (len(shares) - 1) * (size - rows) / (size - 1)
    return float(((counts - rows * shares) ** 2 / (rows * shares)).sum(axis=1).mean() / expected)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("files", nargs="+")
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--steps", type=int, default=600)
    arguments = options.parse_args()
    logging.getLogger("blankverse").setLevel(logging.ERROR)
    common = [f"data.files={arguments.files}", f"train.batch_size={BATCH}", f"train.steps={arguments.steps}"]
    print(describe_machine(("jax",)), end="\n\n")
    print("| Open blocks | Dispersion in 1 batch | In 8 | In 64 | Held-out loss |\n|---|---|---|---|---|")
    for name, lanes in ORDERS.items():
        order = [f"data.block_rows={BLOCK_ROWS}", f"data.open_blocks={lanes}"] if lanes else ["data.block_rows=1"]
        losses = []
        for seed in range(arguments.seeds):
            own = [f"run.seed={seed}", f"run.dir={arguments.runs}/shuffle-{lanes or 'full'}-{seed}", "eval.every=null"]
            losses.append(read_lines(finished(RECIPE, *common, *order, *own) / "metrics.jsonl")[-1]["validation_loss"])
        cells = [f"{dispersion([*common, *order], steps):.2f}" for steps in (1, 8, 64)]
        loss = f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        print(f"| {' | '.join([name, *cells, loss])} |", flush=True)


if __name__ == "__main__":
    main()
