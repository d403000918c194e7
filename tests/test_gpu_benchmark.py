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
    assert refused.returncode == 1 and "JAX sees no GPU" in refused.stderr
    result = subprocess.run([sys.executable, SCRIPT, "--toy"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in result.stdout.splitlines())}
    assert all(cell.endswith("%") for cell in rows["causal window"]) and rows["bias"][2] == "not offered"
    assert all(rows[model][-1].endswith("x") for model in ("ModernBERT-base", "T5 1.1 base", "Llama 1B"))
