"""Measure the time that a run spends on startup, compilation, checkpoints and health metrics.

python benchmarks/overheads.py [--trials 3] [--parts start compile save health]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import describe_machine, logged_steps, spread

from blankverse.configs.schema import LogConfig

TINY_RECIPES = ("gpt-tiny", "bert-tiny", "t5-tiny")
DEPTHS = (2, 8, 32)
SAVE_EVERY = 4


def seconds_to_first_step(recipe: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "blankverse", "train", recipe, f"run.dir={folder}", f"run.cache_dir={cache}"]
        log, began = Path(folder) / "metrics.jsonl", time.perf_counter()
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while not (log.exists() and log.stat().st_size):
                if process.poll() is not None:
                    output.seek(0)
                    sys.exit(output.read())
                time.sleep(0.05)
            seconds = time.perf_counter() - began
            process.kill()
    return seconds


def report_start(trials: int) -> None:
    """Print startup times. A cold start includes training a tokenizer and preparing the built-in corpus."""
    print("\n| Seconds to the first step's end | Cold | Warm |\n|---|---|---|")
    for recipe in TINY_RECIPES:
        pairs = []
        for _ in range(trials):
            with tempfile.TemporaryDirectory() as cache:
                pairs.append([seconds_to_first_step(recipe, cache) for _ in ("cold", "warm")])
        print(f"| `{recipe}` | {' | '.join(spread(list(side)) for side in zip(*pairs, strict=True))} |", flush=True)


def seconds_to_compile(*settings: str) -> float:
    import jax

    import blankverse
    from blankverse.data_pipeline.batches import batch_fields
    from blankverse.objectives.registry import Objective
    from blankverse.parallel.mesh import build_mesh
    from blankverse.trainer import compiled_steps
    from blankverse.trainer.compiled_steps import get_steps
    from blankverse.trainer.inputs import open_inputs

    objective = Objective.of(blankverse.load_config("bench-causal", list(settings)))
    inputs, mesh = open_inputs(objective, None), build_mesh(objective.config)
    jax.clear_caches()
    compiled_steps._recent_steps.clear()
    began = time.perf_counter()
    steps = get_steps(objective.config, objective.device_half(len(inputs.tokenizer)), batch_fields(inputs.host), mesh)
    _ = steps.update
    return time.perf_counter() - began


def report_compile(trials: int) -> None:
    print(f"\n| Seconds to trace and compile | {' | '.join(f'{depth} layers' for depth in DEPTHS)} |\n{'|---' * 4}|")
    for scan in ("model.scan=true", "model.scan=false"):
        cells = (spread([seconds_to_compile(scan, f"model.layers={depth}") for _ in range(trials)]) for depth in DEPTHS)
        print(f"| `{scan}` | {' | '.join(cells)} |", flush=True)


def report_save(trials: int) -> None:
    """Print the cost of a save, measured as the slowdown of the next step, which shares the cores with the write."""
    steps = SAVE_EVERY * (trials + 1) - 1
    lines, _ = logged_steps("bench-causal", [f"checkpoint.every={SAVE_EVERY}", f"train.steps={steps}"])
    usual = statistics.median(line["step_seconds"] for line in lines if line["step"] % SAVE_EVERY != 1)
    stalls = [line["step_seconds"] / usual - 1 for line in lines if line["step"] % SAVE_EVERY == 1]
    print(f"\nA save of `bench-causal` costs {spread(stalls)} steps of {usual:.2f} s")


def report_health(trials: int) -> None:
    """Time `bench-causal`'s step in turn with a twin from which the compiler has pruned the health metrics."""
    import jax

    import blankverse
    from blankverse.data_pipeline.batches import batch_fields
    from blankverse.objectives.registry import Objective
    from blankverse.parallel.mesh import build_mesh, place_batch
    from blankverse.trainer.compiled_steps import StepFunctions, get_steps
    from blankverse.trainer.inputs import open_inputs

    class WithoutHealth(StepFunctions):
        def _update(self, *arguments: Any, **options: Any) -> Any:
            state, output = super()._update(*arguments, **options)
            return state, (output.sums._replace(max_logits={}), output.grad_norm)

    config = blankverse.load_config("bench-causal", ["model.scan=false", "model.remat=none"])
    objective = Objective.of(config)
    inputs, mesh = open_inputs(objective, None), build_mesh(config)
    model, fields = objective.device_half(len(inputs.tokenizer)), batch_fields(inputs.host)
    steps = get_steps(objective.config, model, fields, mesh)
    twin = WithoutHealth(steps.config, model, fields, mesh, steps.attention)
    state, batch = steps.initialize(0), place_batch(inputs.loader.batch(1).arrays, mesh)
    seconds: dict[object, list[float]] = {steps: [], twin: [], "norms": []}
    for _ in range(4 * trials + 1):
        for one in (steps, twin):
            began = time.perf_counter()
            state = jax.block_until_ready(one.update(state, batch, 1e-4, steps.loss_weights(1, 1)))[0]
            seconds[one].append(time.perf_counter() - began)
        began = time.perf_counter()
        steps.param_squares(state.params).block_until_ready()
        seconds["norms"].append(time.perf_counter() - began)
    full, plain, norms = (statistics.median(times[1:]) for times in seconds.values())
    every = LogConfig().every
    print(f"\nA step takes {full:.3f} s, and {plain:.3f} s without health metrics. A log adds {norms:.3f} s")
    print(f"With a log every {every} steps, they cost {(full + norms / every) / plain - 1:.2%}")


def main() -> None:
    parts = {"start": report_start, "save": report_save, "compile": report_compile, "health": report_health}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(describe_machine(("jax", "orbax-checkpoint")))
    for part in arguments.parts:
        parts[part](arguments.trials)


if __name__ == "__main__":
    main()
