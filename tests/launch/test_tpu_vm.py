"""A TPU VM's start-up and shutdown scripts, run by bash with stand-ins for gcloud, the installers and Python."""

import json
import os
import signal
import subprocess

import pytest

from blankverse.launch.restarts import MAX_UNDECIDED, STOP
from tests.launch.support import AWKWARD, TPU_VM, dry_run, find_file, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.smoke]

RESTART_AFTER_A_NOTICE = f"[[ $4 == 143 ]] || exit {STOP}"
# It saves slowly on SIGTERM, and finishes the run once it has a checkpoint.
SAVES_ON_A_NOTICE = """
[[ -e saved ]] && exit 0
trap '/bin/sleep 0.5; touch saved; exit 143' TERM
echo $$ >trainer.tmp && mv trainer.tmp trainer.pid
for _ in {1..1200}; do /bin/sleep 0.05; done
"""


class Host:
    def __init__(self, stand_ins, tmp_path):
        self.sent = dry_run("launch.target=v5e-16", "launch.slices=2", "launch.capacity=spot", *TPU_VM)
        self.home, self._stand_ins, self._tmp_path = tmp_path / "host", stand_ins, tmp_path

    def boot(self, trainer, policy=RESTART_AFTER_A_NOTICE, **others):
        scripts = {
            "gcloud": "[[ $1 != secrets ]] || echo fetched; [[ $3 != --recursive ]] || mkdir -p ${4##*/}\n"
            "[[ $4 != delete || -e refused ]] || { touch refused; exit 1; }",
            "python3": f"for one in installer venv; do mkdir -p $one; cp -r {self._tmp_path}/bin $one; done",
            "python": f"if [[ $2 == blankverse ]]; then\n{trainer}\nelse\n{policy}\nfi",
            "uv": "",
            "sync": "",
            "sleep": "/bin/sleep 0.05",
        }
        self._calls = self._stand_ins(**scripts | others)
        return self.run("startup.sh")

    def run(self, name):
        environment = os.environ | {"BLANKVERSE_HOME": str(self.home)}
        return subprocess.Popen(["bash", "-c", find_file(self.sent, name)], env=environment)

    def calls(self, word):
        return [call for call in self._calls() if word in call]

    def outcome(self):
        path = self.home / "outcome.json"
        return json.loads(path.read_text()) if self.calls("outcome.json") else None


@pytest.fixture
def host(stand_ins, tmp_path):
    return Host(stand_ins, tmp_path)


def test_the_resource_has_autocheckpoint_both_scripts_and_its_network():
    network = ["launch.network=research", "launch.subnetwork=projects/p/regions/r/subnetworks/s"]
    settings = ["launch.target=v5e-16", "launch.slices=2", "launch.capacity=spot", "launch.internal_ips=true"]
    sent = dry_run(*settings, *network, *TPU_VM)
    (create,) = sent["commands"]
    assert create[:6] == ["gcloud", "alpha", "compute", "tpus", "queued-resources", "create"]
    assert {
        "--accelerator-type=v5litepod-16",
        "--runtime-version=v2-alpha-tpuv5-lite",
        "--node-count=2",
        "--spot",
        "--autocheckpoint-enabled",
        "--network=research",
        "--subnetwork=projects/p/regions/r/subnetworks/s",
        "--internal-ips",
    } < set(create)
    scripts = dict(pair.split("=") for pair in create[-1].removeprefix("--metadata-from-file=").split(","))
    assert list(scripts) == ["startup-script", "shutdown-script"] and set(scripts.values()) < set(sent["files"])
    (plain,) = dry_run("launch.target=v5e-16", *TPU_VM)["commands"]
    assert not [option for option in plain if option.startswith(("--network", "--subnetwork", "--internal", "--spot"))]


@pytest.mark.parametrize("can_install", [True, False])
def test_a_host_installs_trains_again_after_a_preemption_and_gives_the_slice_back(can_install, host):
    preempted_once = 'echo "$HF_TOKEN $PYTHONUNBUFFERED"; [[ -e once ]] && exit 0; touch once; exit 143'
    assert host.boot(preempted_once, uv=f"exit {int(not can_install)}").wait(60) == 0

    trained = [call[4:] for call in host.calls("train")]
    assert trained == ([["gs://bucket/My Run $(x)/job/config.yaml", AWKWARD]] * 2 if can_install else [])
    assert ("fetched 1" in (host.home / "host.log").read_text()) == can_install
    assert (host.outcome() is None) == can_install
    assert [call[5:7] for call in host.calls("delete")] == [[host.sent["commands"][0][6], "--zone=us-east5-b"]] * 2
    assert not (host.home / "pwned").exists()


def test_a_shutdown_waits_for_the_save_and_the_next_boot_resumes_without_installing(host):
    startup = host.boot(SAVES_ON_A_NOTICE)
    wait_until((host.home / "trainer.pid").exists)
    assert host.run("shutdown.sh").wait(60) == 0
    assert (host.home / "saved").exists() and not host.calls("delete")
    startup.wait(60)
    assert len(host.calls("train")) == 1

    assert host.boot(SAVES_ON_A_NOTICE, python3="exit 1").wait(60) == 0
    assert len(host.calls("train")) == 2 and host.outcome() is None and host.calls("delete")
    assert host.run("shutdown.sh").wait(60) == 0


def test_a_maintenance_notice_to_the_trainer_alone_saves_and_keeps_the_slice(host):
    startup = host.boot(SAVES_ON_A_NOTICE)
    wait_until((host.home / "trainer.pid").exists)
    os.kill(int((host.home / "trainer.pid").read_text()), signal.SIGTERM)
    assert startup.wait(60) == 0
    assert [call[4] for call in host.calls("blankverse.launch.restarts")] == ["143", "0"]


def test_a_crash_of_the_restart_policy_does_not_delete_the_slice(host):
    fails_twice = "echo >>attempts; (( $(wc -l <attempts) > 2 ))"
    assert host.boot(fails_twice, policy="exit 1").wait(60) == 0
    assert len(host.calls("train")) == 3
    assert host.outcome() == {"state": "finished", "detail": "", "status": 0}


def test_a_slice_on_which_nothing_works_is_given_back_in_the_end(host):
    assert host.boot("exit 1", policy="exit 1").wait(60) == 0
    assert len(host.calls("train")) == 1 + MAX_UNDECIDED
    assert host.outcome()["state"] == "failed" and host.calls("delete")


def test_an_install_and_a_secret_are_retried(host):
    def failing_thrice(name):
        return f"echo >>{name}; (( $(wc -l <{name}) > 3 ))"

    gcloud = f"[[ $3 != --recursive ]] || mkdir -p ${{4##*/}}; [[ $1 != secrets ]] || {{ {failing_thrice('asked')}; }}"
    assert host.boot("exit 0", uv=failing_thrice("tried"), gcloud=gcloud).wait(60) == 0
    assert len(host.calls("train")) == 1 and len(host.calls("secrets")) == 4 and host.outcome() is None
