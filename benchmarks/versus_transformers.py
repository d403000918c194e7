"""Time `blankverse train` and transformers in turn, on the same model, on the CPU in float32.

    python benchmarks/versus_transformers.py [RECIPE ...] [--pairs 5] [--set KEY=VALUE ...]

Each side runs in a fresh process. Ours is the whole command, with its input pipeline, its logs and its final
checkpoint. Peak memory is the process's largest resident set.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

WARMUP_STEPS = 2


class Measurement(NamedTuple):
    step_seconds: float
    peak_bytes: int


def run(*arguments: str) -> tuple[str, int]:
    """Standard output and peak memory of a Python process."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {' '.join(arguments)}")
        output.seek(0)
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def print_peer_job(recipe: str, overrides: list[str]) -> None:
    """The model that an export of the recipe would describe, and the shape of its batches."""
    import blankverse
    from blankverse.huggingface.families import family_for
    from blankverse.huggingface.writing import model_config
    from blankverse.objectives.registry import Objective
    from blankverse.trainer.inputs import open_inputs

    config = blankverse.load_config(recipe, overrides)
    objective = Objective.of(config)
    inputs = open_inputs(objective, None)
    family = family_for(config.sized_model(), objective.device_class.task, inputs.tokenizer)
    job = {
        "config": model_config(family, config.sized_model(), inputs.tokenizer),
        "auto_class": family.auto_class,
        "task": family.task,
        "rows": config.train.batch_size,
        "length": config.data.seq_len,
        "targets": inputs.host.fields["targets"].shape[0],
        "steps": config.train.steps,
    }
    print(json.dumps(job))


def peer_job(recipe: str, overrides: list[str]) -> dict:
    # In a process of its own: a child's peak memory starts from its parent's.
    return json.loads(run(__file__, recipe, "--peer-job", "--set", *overrides)[0])


def train(recipe: str, overrides: list[str]) -> tuple[dict[str, float], int]:
    """The median of each logged figure after the warm-up, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run("-m", "blankverse", "train", recipe, "log.every=1", *overrides, f"run.dir={folder}")
        logged = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    warm = [line for line in logged if line["step"] > WARMUP_STEPS]
    return {key: statistics.median(line[key] for line in warm) for key in warm[0]}, peak


def time_ours(recipe: str, overrides: list[str]) -> Measurement:
    figures, peak = train(recipe, overrides)
    return Measurement(figures["step_seconds"], peak)


def time_peer(job: dict) -> Measurement:
    output, peak = run(str(Path(__file__).with_name("peer.py")), json.dumps(job))
    return Measurement(statistics.median(json.loads(output)["seconds"][WARMUP_STEPS:]), peak)


def report(recipe: str, pairs: list[tuple[Measurement, Measurement]]) -> str:
    speed = [peer.step_seconds / ours.step_seconds for ours, peer in pairs]
    memory = [ours.peak_bytes / peer.peak_bytes for ours, peer in pairs]
    sides = [
        f"{statistics.median(one.step_seconds for one in side):.2f} s, "
        f"{statistics.median(one.peak_bytes for one in side) / 2**30:.2f} GiB"
        for side in zip(*pairs, strict=True)
    ]
    ratios = [
        f"{statistics.median(values):.2f}x ({min(values):.2f} to {max(values):.2f})" for values in (speed, memory)
    ]
    return f"| {' | '.join([f'`{recipe}`', *sides, *ratios])} |"


def describe_machine(packages: tuple[str, ...] = ("jax", "torch", "transformers")) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("blankverse", *packages)]
    hardware = f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["bench-causal", "bench-mlm", "bench-span"])
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--set", nargs="*", default=[], dest="overrides", metavar="KEY=VALUE")
    parser.add_argument("--peer-job", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    if arguments.peer_job:
        print_peer_job(arguments.recipes[0], arguments.overrides)
        return
    print(describe_machine(), f"median of {arguments.pairs} pairs (lowest to highest)\n", sep="; ")
    print("| Recipe | blankverse | transformers | Speed | Peak memory |\n|---|---|---|---|---|", flush=True)
    for recipe in arguments.recipes:
        job = peer_job(recipe, arguments.overrides)
        pairs = [(time_ours(recipe, arguments.overrides), time_peer(job)) for _ in range(arguments.pairs)]
        print(report(recipe, pairs), flush=True)


if __name__ == "__main__":
    main()
