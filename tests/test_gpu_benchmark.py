import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ONE_QUICK_DEVICE

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"


@pytest.mark.slow
@pytest.mark.wide
def test_the_gpu_script_runs_at_toy_size_and_needs_a_gpu_otherwise(monkeypatch):
    for name, value in ONE_QUICK_DEVICE.items():
        monkeypatch.setenv(name, value)
    refused = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert refused.returncode == 1 and "no GPU" in refused.stderr
    result = subprocess.run(
        [sys.executable, SCRIPT, "--toy", "ModernBERT-base", "Llama-1B"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in result.stdout.splitlines())}
    assert all(rows[model][-1].endswith("x") for model in ("ModernBERT-base", "Llama-1B"))
    slower = ["--set", "train.batch_size=128"]  # So that the run is still going when its checkpoint is whole.
    result = subprocess.run(
        [sys.executable, SCRIPT, "--toy", "--resume", "T5-base", *slower], capture_output=True, text=True
    )
    assert result.returncode == 0 and "T5-base: resumed" in result.stdout, result.stderr
