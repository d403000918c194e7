"""GPUDirect in a JobSet, and the restarts that a pod's first process and the JobSet's rules make together."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

import blankverse
from blankverse.configs.loader import with_overrides
from blankverse.launch import pod, restarts
from blankverse.launch.client import BACKENDS, describe_job
from blankverse.launch.job import JobFolder, JobRecord
from blankverse.objectives.registry import Objective
from tests.launch.support import A3_MEGA, GKE, dry_run, find_file, wait_until
from tests.support import ONE_QUICK_DEVICE, TINY, short_run

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


def read_jobset(sent):
    return yaml.safe_load(find_file(sent, "jobset.yaml"))["spec"]


def read_template(sent):
    return read_jobset(sent)["replicatedJobs"][0]["template"]["spec"]["template"]


def read_networks(template):
    interfaces = json.loads(template["metadata"]["annotations"]["networking.gke.io/interfaces"])
    return {one["interfaceName"]: one["network"] for one in interfaces}


@pytest.mark.parametrize(
    ("settings", "last_network", "count", "sidecar", "variable"),
    [
        (["launch.target=h100-16"], ("eth4", "vpc4"), 4, "tcpx-daemon", "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME"),
        (["launch.target=h100-16", A3_MEGA], ("eth8", "vpc8"), 8, "tcpxo-daemon", pod.NCCL_PROFILE),
        (["launch.target=h200-16"], ("eth9", "rdma-7"), 8, None, pod.NCCL_PROFILE),
        (["launch.target=b200-16"], ("eth9", "rdma-7"), 8, None, pod.NCCL_PROFILE),
    ],
)
def test_several_gpu_nodes_get_the_gpudirect_of_their_machine_type(settings, last_network, count, sidecar, variable):
    sent = dry_run(*settings, "launch.env.NCCL_ALGO=Tree", *GKE)
    template = read_template(sent)
    spec, networks = template["spec"], list(read_networks(template).items())
    assert (networks[0], networks[-1], len(networks)) == (("eth0", "default"), last_network, 1 + count)

    (trainer,), sidecars = spec["containers"], spec.get("initContainers", [])
    assert [(one["name"], one["restartPolicy"]) for one in sidecars] == ([(sidecar, "Always")] if sidecar else [])
    if sidecar:
        devices = yaml.safe_load(template["metadata"]["annotations"][f"devices.gke.io/container.{sidecar}"])
        assert {"/dev/nvidia0", "/dev/nvidia7", "/dev/nvidiactl", "/dev/nvidia-uvm"} < {one["path"] for one in devices}
    mounted = {mount["name"] for container in (trainer, *sidecars) for mount in container["volumeMounts"]}
    assert sorted(mounted) == sorted(volume["name"] for volume in spec["volumes"])

    variables = {one["name"]: one.get("value") for one in trainer["env"]}
    assert len(variables) == len(trainer["env"]) and variable in variables and variables["NCCL_ALGO"] == "Tree"
    folders = tuple(mount["mountPath"] for mount in trainer["volumeMounts"])
    paths = (pod.NCCL_PLUGIN, pod.NCCL_PROFILE, "NCCL_GPUDIRECTTCPX_UNIX_CLIENT_PREFIX")
    assert all(variables[name].startswith(folders) for name in paths if name in variables)
    assert "jax[cuda12]" in find_file(sent, "requirements.txt").splitlines()
    assert any("libibverbs1" in word for word in sent["commands"][0]) == (sidecar is None)


@pytest.mark.parametrize(
    "settings", ["h100-8", "a100-16", "v6e-64", "h100-16 launch.gpus_per_host=4", "h100-16 launch.gpu_networks=[]"]
)
def test_other_jobs_use_the_ordinary_network(settings):
    template = read_template(dry_run(*f"launch.target={settings}".split(), *GKE))
    assert "metadata" not in template and "NCCL" not in json.dumps(template)


def listing(items):
    return f"echo '{json.dumps({'items': items})}'"


def networks(*names):
    return listing([{"metadata": {"name": name}, "spec": {"type": "Device"}} for name in names])


def installer(name, release="v1.0.15"):
    containers = [{"image": f"registry.example/nccl-plugin-gpudirecttcpx-dev:{release}"}]
    return listing([{"metadata": {"name": name}, "spec": {"template": {"spec": {"initContainers": containers}}}}])


VPCS, NICS = [f"vpc{number}" for number in range(1, 9)], [f"a3-gpu-{number}-net" for number in range(8)]
FORBIDDEN = "echo 'Error from server (Forbidden)' >&2; exit 1"
NO_SUCH_TYPE = """echo "error: the server doesn't have a resource type" >&2; exit 1"""


@pytest.mark.parametrize(
    ("settings", "listed_networks", "daemon_sets", "expected", "tag"),
    [
        ([], networks(*VPCS), installer("nccl-tcpxo-installer"), VPCS, "v1.0.21"),
        ([], networks("gvnic-1", *NICS), installer("nccl-tcpxo-installer", "v1.0.17-1"), NICS, "v1.0.23"),
        ([], networks(*VPCS), FORBIDDEN, VPCS, "v1.0.21"),
        ([f"launch.gpu_networks={NICS[::-1]}"], FORBIDDEN, FORBIDDEN, NICS[::-1], "v1.0.21"),
        (["launch.gpudirect_image=mine:1"], networks(*VPCS), installer("nccl-tcpxo-installer"), VPCS, "1"),
        ([], networks(*VPCS), installer("nccl-tcpx-installer"), None, None),
        ([], networks(*VPCS[:4]), installer("nccl-tcpxo-installer"), None, None),
        ([], NO_SUCH_TYPE, listing([]), None, None),
    ],
)
def test_gpudirect_is_fitted_to_the_cluster(settings, listed_networks, daemon_sets, expected, tag, stand_ins, caplog):
    stand_ins(kubectl=f"if [[ $2 == daemonsets ]]; then {daemon_sets}; else {listed_networks}; fi")
    config = blankverse.load_config("llama3-8b", ["launch.target=h100-16", A3_MEGA, *settings, *GKE[:-2]])
    job, _ = describe_job(Objective.of(config), "gke", None)
    fitted = with_overrides(job.config, BACKENDS["gke"].fit_to_cluster(job))
    _, submission = describe_job(Objective.of(fitted), "gke", None)
    template = read_template({"files": {str(path): text for path, text in submission.files.items()}})
    assert ("ordinary network" in caplog.text) == ("metadata" not in template) == (expected is None)
    if expected is not None:
        assert list(read_networks(template).values())[1:] == expected
        assert template["spec"]["initContainers"][0]["image"].rpartition(":")[2] == tag


def action_on(status, jobset):
    """Match a container's exit status as the Job controller and then the JobSet controller do."""
    rules = jobset["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"]["rules"]
    for index, rule in enumerate(rules):
        if status in rule.get("onExitCodes", {}).get("values", ()):
            message = f"Container trainer failed with exit code {status} matching FailJob rule at index {index}"
            matching = jobset["failurePolicy"]["rules"]
            return next(one["action"] for one in matching if re.search(one["onJobFailureMessagePatterns"][0], message))
    return "RestartJobSet"


FREE, COUNTED, FAIL = "RestartJobSetAndIgnoreMaxRestarts", "RestartJobSet", "FailJobSet"


@pytest.fixture(scope="module")
def jobset():
    return read_jobset(dry_run("launch.target=v6e-64", *GKE))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(restarts, "_RETRY_SECONDS", ())
    folder = JobFolder(tmp_path / "run")
    folder.path.mkdir(parents=True)
    return folder


def attempt(folder, script, host="a"):
    return pod.run_pod(["bash", "-c", script], folder, 2, host)


def test_a_long_run_outlives_any_number_of_faults_but_not_several_in_a_row(folder, jobset):
    for step in range(1, 3 + jobset["failurePolicy"]["maxRestarts"]):
        (folder.run / f"checkpoints/{step}").mkdir(parents=True)
        assert action_on(attempt(folder, "exit 1"), jobset) == FREE
    assert [action_on(attempt(folder, one), jobset) for one in ("exit 143", "kill -ABRT $$")] == [FREE, FREE]
    assert action_on(attempt(folder, "exit 1"), jobset) == FAIL
    assert "3 fault" in json.loads(folder.outcome.read_text())["detail"]
    assert action_on(attempt(folder, "exit 0", host="b"), jobset) == FAIL


@pytest.mark.parametrize(("status", "state"), [(0, "finished"), (2, "failed")])
def test_a_pod_records_a_finished_run_and_a_mistake(status, state, folder, jobset):
    assert attempt(folder, f"exit {status}") == status
    assert json.loads(folder.outcome.read_text())["state"] == state
    assert action_on(2, jobset) == FAIL


def test_a_container_that_was_killed_outright_is_counted_by_the_next(folder, jobset):
    script = "import sys; from blankverse.launch import job, pod\n"
    script += "sys.exit(pod.run_pod(['bash', '-c', 'kill -KILL $PPID'], job.JobFolder(sys.argv[1]), 1, 'a'))"
    statuses = [subprocess.run([sys.executable, "-c", script, folder.run]).returncode for _ in range(3)]
    assert statuses[:2] == [-9, -9] and action_on(137, jobset) == FREE
    assert action_on(statuses[2], jobset) == FAIL


def test_a_pod_trains_while_its_counts_cannot_be_kept_and_leaves_the_limit_to_the_jobset(folder, jobset):
    for name in ("faults-a.json", "faults-a-running.json", "outcome.json"):
        (folder.path / name).mkdir()
    assert attempt(folder, "exit 0") == 0
    assert action_on(attempt(folder, "exit 1"), jobset) == COUNTED
    assert jobset["failurePolicy"]["maxRestarts"] == restarts.MAX_UNDECIDED


def test_the_trainer_gets_the_plugins_settings_unless_the_user_has_set_them(folder, tmp_path, monkeypatch):
    profile = tmp_path / "a profile.sh"
    profile.write_text("echo hello\nexport NCCL_A='a b' NCCL_B=theirs LD_LIBRARY_PATH=/gib:$LD_LIBRARY_PATH\nfalse\n")
    for name, value in {pod.NCCL_PROFILE: str(profile), "NCCL_B": "mine", "LD_LIBRARY_PATH": "/driver"}.items():
        monkeypatch.setenv(name, value)
    assert attempt(folder, '[[ "$NCCL_A|$NCCL_B|$LD_LIBRARY_PATH" == "a b|mine|/gib:/driver" ]]') == 0


def test_a_node_without_the_plugin_fails_and_names_the_way_out(folder, jobset, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(pod.NCCL_PLUGIN, str(tmp_path / "libnccl-net.so"))
    monkeypatch.setattr(pod, "_INSTALLER_SECONDS", 0.2)
    assert action_on(attempt(folder, "exit 0"), jobset) == FREE
    assert "launch.gpu_networks=[]" in capsys.readouterr().err


def test_sigterm_to_the_pod_reaches_the_real_trainer_and_is_not_a_fault(corpus, folder):
    command = read_template(dry_run("launch.target=v6e-64", *GKE))["spec"]["containers"][0]["command"]
    settings = ["gpt-tiny", *TINY, *short_run(corpus, folder.run), "train.steps=1e6", "checkpoint.every=null"]
    environment = os.environ | ONE_QUICK_DEVICE | {pod.RUN_DIR: str(folder.run), pod.RESTARTS: "0"}
    metrics = folder.run / "metrics.jsonl"
    with subprocess.Popen([sys.executable, *command[1:4], *settings], env=environment) as process:
        try:
            wait_until(lambda: metrics.exists() and metrics.read_text())
        finally:
            process.terminate()
    assert process.returncode == 143
    assert len(list((folder.run / "checkpoints").iterdir())) == 1 and not list(folder.path.iterdir())


def test_a_hosts_log_is_found_by_its_slice_and_its_place_in_it(tmp_path, monkeypatch):
    folder = JobFolder(tmp_path)
    folder.path.mkdir()
    folder.config.write_text("launch: {slices: 2}")
    monkeypatch.setattr("blankverse.launch.gke.run_command", lambda *command, unless: " ".join(command))
    asked = BACKENDS["gke"].read_logs(JobRecord("gke", "job", hosts=8), folder, 5)
    assert "jobset.sigs.k8s.io/job-index=1,batch.kubernetes.io/job-completion-index=1 " in asked
