"""Measure how many steps Muon needs to match AdamW's validation loss, for causal and masked LM.

    python benchmarks/muon_study.py

Each optimizer's learning rate is doubled or halved on one seed until both neighbors are worse. Results come from three
other seeds, to avoid selection bias. Every run trains on the built-in code and decays its learning rate to zero.
"""

import functools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from studies import parser, trained

RECIPES = {"causal": "llama-tiny", "masked": "modernbert-tiny"}
SETTINGS = ["model.layers=4", "data.vocab_size=2048", "data.holdout=0.02", "checkpoint.every=null", "log.every=50"]
SETTINGS += ["optimizer.schedule=linear", "optimizer.final_ratio=0", "optimizer.warmup=0.1"]
STEPS, FIRST_RATE, SEEDS = 800, 4e-3, (1, 2, 3)
SHARES = {"adamw": (1.0,), "muon": (0.7, 0.5)}
"""Of `STEPS`. The rate is tuned for the first."""


def final_loss(runs: Path, recipe: str, optimizer: str, share: float, rate: float, seed: int) -> float:
    folder = runs / f"{recipe}-{optimizer}-{share}-{rate}-{seed}"
    own = [f"optimizer.name={optimizer}", f"optimizer.learning_rate={rate}", f"train.steps={round(share * STEPS)}"]
    trained(folder, recipe, *SETTINGS, *own, f"run.seed={seed}")
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]


def searched(loss_at: Callable[[float], float]) -> dict[float, float]:
    """Search until the best learning rate has a worse one on each side, and return the loss at each rate tried."""
    losses = {FIRST_RATE: loss_at(FIRST_RATE)}
    while True:
        best = min(losses, key=losses.__getitem__)
        untried = [rate for rate in (best * 2, best / 2) if rate not in losses]
        if not untried:
            return dict(sorted(losses.items()))
        losses[untried[0]] = loss_at(untried[0])


def study(runs: Path, objective: str, core: int) -> tuple[list[str], float]:
    """Return one objective's table rows and the CPU time that they took."""
    os.sched_setaffinity(0, {core})
    rows, baseline = [], []
    for optimizer, shares in SHARES.items():
        loss = functools.partial(final_loss, runs, RECIPES[objective], optimizer)
        search = searched(functools.partial(loss, shares[0], seed=0))
        rate = min(search, key=search.__getitem__)
        print(objective, optimizer, ", ".join(f"{value:.3f} at {tried:g}" for tried, value in search.items()))
        for share in shares:
            losses = [loss(share, rate, seed) for seed in SEEDS]
            baseline = baseline or losses
            gaps = [own - other for own, other in zip(losses, baseline, strict=True)]
            gap = f"{statistics.mean(gaps):+.3f} ± {statistics.stdev(gaps) / math.sqrt(len(gaps)):.3f}" * any(gaps)
            each = ", ".join(f"{value:.3f}" for value in losses)
            rows.append(f"| {objective} | {optimizer} | {round(share * STEPS)} | {rate:g} | {each} | {gap} |")
    return rows, time.process_time()


def main() -> None:
    runs, cores = parser(__doc__).parse_args().runs, sorted(os.sched_getaffinity(0))
    with ProcessPoolExecutor(len(RECIPES), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(study, runs, name, cores[at % len(cores)]) for at, name in enumerate(RECIPES)]
        tables, seconds = zip(*(job.result() for job in jobs), strict=True)
    print(f"\n| Objective | Optimizer | Steps | Rate | Validation loss, by seed | Against AdamW |\n{'|---' * 6}|")
    print(*(row for rows in tables for row in rows), sep="\n")
    print(f"\n{sum(seconds) / 60:.0f} minutes of processor time")


if __name__ == "__main__":
    main()
