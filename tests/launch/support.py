"""Arguments and helpers for tests of what `submit` sends."""

import json
import time

from tests.support import cli

AWKWARD = "a b'c\"d $(touch pwned) `touch pwned` $HOME %j {x}\n#SBATCH --e"
IN_THE_CLOUD = ["run.dir=gs://bucket/My Run $(x)", "data.files=gs://bucket/store", f"launch.env.NOTE={AWKWARD}"]
GKE = [*IN_THE_CLOUD, "launch.image=registry.example/team/trainer", "launch.secrets=[keys]", "--on", "gke"]
TPU_VM = [*IN_THE_CLOUD, "launch.zone=us-east5-b", "launch.secrets=[HF_TOKEN]", "--on", "tpu-vm"]
A3_MEGA = "launch.node_selector={cloud.google.com/gke-accelerator: nvidia-h100-mega-80gb}"
LLAMA = ["llama3-8b", f"data.files={__file__}"]  # No test reads it.


def dry_run(*arguments):
    result = cli("submit", *LLAMA, *arguments, "--dry-run", "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def find_file(sent, name):
    return next(text for path, text in sent["files"].items() if path.endswith(name))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
