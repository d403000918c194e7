"""A run folder at gs://, served by an emulator on loopback. Each command is a process, with the emulator's address."""

import json
import os
import socket
import subprocess
import sys
import time

import gcsfs
import pytest

import blankverse
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, read_metrics, repeatable, short_run, wait_for_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def emulator():
    """Its files, and the variables that send every client to it and none to a metadata service."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    variables = {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), address),
        **dict.fromkeys(("FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN"), "anon"),
        "NO_GCE_CHECK": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        **ONE_QUICK_DEVICE,
    }
    options = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory", "--default-bucket", "runs"]
    with subprocess.Popen(
        [sys.executable, "-m", "gcp_storage_emulator", *options], stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for_port(port, server)
            files = gcsfs.core.GCSFileSystem(token="anon", endpoint_url=f"http://{address}", use_listings_cache=False)
            yield files, os.environ | variables
        finally:
            server.kill()


def test_a_run_in_a_bucket_is_killed_resumes_and_exports_as_one_on_a_disk(emulator, corpus, job, tmp_path):
    files, environment = emulator

    def start(*arguments):
        script = (
            "from blankverse import cli; from blankverse.trainer import locks; locks._RENEWAL_SECONDS = 0.5; cli.main()"
        )
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def finish(*arguments):
        with start(*arguments) as process:
            output = process.communicate(timeout=200)[0]
        assert process.returncode == 0, output
        return output

    train = ["train", "gpt-tiny", *TINY, *short_run(corpus, "gs://runs/first")]
    with start(*train) as process:
        while not files.exists("runs/first/checkpoints/8/commit_success.txt"):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        process.kill()
    # Step 8 as a copy may be, without its marker; and step 12 as a kill leaves it.
    files.rm("runs/first/checkpoints/8/commit_success.txt")
    if files.exists("runs/first/checkpoints/12"):
        files.rm("runs/first/checkpoints/12", recursive=True)
    files.pipe("runs/first/checkpoints/12/params/half", b"written")

    output = finish(*train)
    assert "Resuming gs://runs/first from step 8" in output
    assert not files.exists("runs/first/.lock") and not files.exists("runs/first/checkpoints/12/params/half")
    assert files.glob("runs/first/tensorboard/events*")
    finish("export", "gs://runs/first", "--out", tmp_path / "exported")

    on_disk = blankverse.train(job()).run_dir
    logged = [json.loads(line) for line in files.cat("runs/first/metrics.jsonl").splitlines()]
    for line, expected in zip(repeatable(logged), repeatable(read_metrics(on_disk)), strict=True):
        assert line == pytest.approx(expected, abs=1e-4)
    assert_trees_close(blankverse.load(tmp_path / "exported").params, blankverse.load(on_disk).params, 1e-3)
