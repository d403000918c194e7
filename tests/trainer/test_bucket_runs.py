"""A run folder at gs://, served by an emulator on loopback. Each command is a process, with the emulator's address."""

import json
import os
import re
import socket
import subprocess
import sys
import time

import gcsfs
import pytest

import blankverse
from tests.storage.gateway import Gateway
from tests.support import ONE_QUICK_DEVICE, TINY, assert_trees_close, read_metrics, repeatable, short_run, wait_for_port
from tests.trainer.event_files import shown_scalars

pytestmark = pytest.mark.slow


class OutageGateway(Gateway):
    """Refuses the first upload whose name matches each of `outages`."""

    def __init__(self, emulator_port):
        super().__init__(emulator_port)
        self.outages = []

    def intercept(self, request, body):
        head = request.path.encode() + body[:500]
        if request.command == "POST" and (outage := next((one for one in [*self.outages] if one in head), None)):
            self.outages.remove(outage)
            return 403, b"the bucket is out"  # The client would retry a 503 by itself.
        return None


@pytest.fixture
def emulator(tmp_path):
    """Yields its files, its outages, and variables that send every client to it and leave the rest at defaults."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    gateway = OutageGateway(port)
    variables = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{gateway.server_port}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # With no metadata service and no credentials of the developer's, Orbax cannot ask Google about the bucket.
        **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), address),
        **dict.fromkeys(("FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN"), "anon"),
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "no credentials"),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "NO_GCE_CHECK": "true",
        **ONE_QUICK_DEVICE,
    }
    options = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory", "--default-bucket", "runs"]
    command = [sys.executable, "-m", "gcp_storage_emulator", *options]
    with gateway, subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port, server)
            files = gcsfs.GCSFileSystem(token="anon", endpoint_url=f"http://{address}", use_listings_cache=False)
            yield files, gateway.outages, os.environ | variables
        finally:
            server.kill()


def test_a_run_in_a_bucket_survives_a_kill_damage_and_failed_uploads_and_exports(emulator, corpus, job, tmp_path):
    files, outages, environment = emulator

    def start(*arguments):
        script = "from blankverse import cli; from blankverse.checkpoint import locks; "
        script += "locks._RENEWAL_SECONDS = 0.5; cli.main()"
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
            time.sleep(0.05)
        process.kill()
    assert json.loads(files.cat("runs/first/metrics.jsonl").splitlines()[7])["step"] == 8, "a saved step is logged"
    # Step 4 as a copy may be, without its marker; step 8 damaged; and step 12 as a kill leaves it.
    files.rm("runs/first/checkpoints/4/commit_success.txt")
    files.rm(files.find("runs/first/checkpoints/8/params/ocdbt.process_0/d")[0])
    if files.exists("runs/first/checkpoints/12"):
        files.rm("runs/first/checkpoints/12", recursive=True)
    files.pipe("runs/first/checkpoints/12/params/half", b"written")

    outages += [b"metrics.jsonl", b"tfevents", b"xplane.pb"]
    output = finish(*train, "checkpoint.keep=2", "log.profile_from=6", "log.profile_steps=1")
    assert re.search("step 8 .*corrupt", output) and re.search("Resuming gs://runs/first .*step 4", output)
    assert not outages and output.count("is behind") == 3, output
    assert "Traceback" not in output, output
    assert sorted(path.rpartition("/")[2] for path in files.ls("runs/first/checkpoints")) == ["12", "8"]
    assert files.glob("runs/first/damaged/8-*/record/data.json")
    assert files.glob("runs/first/tensorboard/plugins/profile/*/*.xplane.pb")
    assert not files.exists("runs/first/.lock") and not files.exists("runs/first/checkpoints/12/params/half")
    finish("export", "gs://runs/first", "--out", tmp_path / "exported", "--no-verify")

    on_disk = blankverse.train(job()).run_dir
    logged = [json.loads(line) for line in files.cat("runs/first/metrics.jsonl").splitlines()]
    events = b"".join(map(files.cat, sorted(files.glob("runs/first/tensorboard/events*"))))
    assert shown_scalars(events, "loss") == [(line["step"], pytest.approx(line["loss"])) for line in logged]
    for line, expected in zip(repeatable(logged), repeatable(read_metrics(on_disk)), strict=True):
        assert line == pytest.approx(expected, abs=1e-4)
    assert_trees_close(blankverse.load(tmp_path / "exported").params, blankverse.load(on_disk).params, 1e-3)
