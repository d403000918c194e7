"""Shared helpers that run a process and describe the machine and the results."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

WARMUP_STEPS = 2


def run(*arguments: str, python: Sequence[str] = (sys.executable,), quiet: bool = False) -> tuple[str, int]:
    """Run Python and return its standard output and peak memory. With `quiet`, show its log only on failure."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*python, *arguments], stdout=output, stderr=log if quiet else None)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output.seek(0)
        if status:
            sys.exit(f"{log.read()}failed: {' '.join(arguments)}")
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_lines(path: Path) -> list[dict[str, float]]:
    return list(map(json.loads, path.read_text().splitlines()))


def logged_steps(recipe: str, overrides: list[str]) -> tuple[list[dict[str, float]], int]:
    """Run `blankverse train` and return its log entries after warmup, and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run("-m", "blankverse", "train", recipe, "log.every=1", *overrides, f"run.dir={folder}")
        return [line for line in read_lines(Path(folder) / "metrics.jsonl") if line["step"] > WARMUP_STEPS], peak


def train(recipe: str, overrides: list[str]) -> tuple[dict[str, float], int]:
    """Run `blankverse train` and return each metric's median after warmup, and the peak memory."""
    lines, peak = logged_steps(recipe, overrides)
    return {key: statistics.median(line[key] for line in lines if key in line) for key in lines[0]}, peak


def spread(values: list[float], unit: str = "") -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def describe_machine(packages: tuple[str, ...] = ("jax", "torch", "transformers")) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("blankverse", *packages)]
    hardware = f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}"
