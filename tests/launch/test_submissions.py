"""What is sent to each scheduler. Scripts are run by bash, with stand-ins for the schedulers' commands."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml

import blankverse
from blankverse.launch import code, gke, pod, tpu_vm
from blankverse.launch.client import BACKENDS
from blankverse.launch.job import JobRecord
from tests.launch.support import A3_MEGA, AWKWARD, GKE, LLAMA, TPU_VM, dry_run, find_file
from tests.support import cli, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.smoke]


@pytest.mark.parametrize("arguments", [["--on", "local"], ["--on", "slurm"], GKE, TPU_VM], ids=BACKENDS)
def test_a_dry_run_writes_nothing_and_no_secret_is_in_it(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the secret")
    monkeypatch.chdir(tmp_path)
    target = ["launch.target=v6e-256"] if arguments in (GKE, TPU_VM) else []
    arguments = [f"run.cache_dir={tmp_path}/cache", *target, *arguments]
    sent, shown = dry_run(*arguments), cli("submit", *LLAMA, *arguments, "--dry-run").stdout
    assert all(text in shown for text in sent["files"].values()) and "the secret" not in shown
    assert sent == dry_run(*arguments)
    assert not snapshot(tmp_path)


def test_what_is_submitted_is_what_the_dry_run_showed(stand_ins, tmp_path):
    calls = stand_ins(
        sbatch="echo '41;other'", squeue='echo CLUSTER: other; echo "PENDING|$(cat name)|Priority"', sinfo=""
    )
    arguments = [f"run.dir={tmp_path}/run", "launch.target=h100-64", "launch.sbatch=[--time=9]", "--on", "slurm"]
    sent = dry_run(*arguments)
    assert cli("submit", *LLAMA, *arguments).exit_code == 0
    _, sbatch, squeue = calls()
    assert sbatch[:-1] == sent["commands"][0]
    assert {"--nodes=8", "--ntasks-per-node=1", "--gpus-per-node=8", "--requeue", "--time=9"} < set(sbatch)
    assert all(Path(path).read_text() == text for path, text in sent["files"].items())
    assert all(Path(path).exists() for path in sent["code"])
    assert {"--jobs=41", "--clusters=other"} < set(squeue)
    stored = blankverse.load_config(tmp_path / "run/job/config.yaml")
    assert (stored.cluster.devices, stored.model) == (64, blankverse.load_config("llama3-8b").model)


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (2, False), (143, True), (1, True)])
def test_the_batch_script_keeps_values_as_text_and_requeues_when_it_should(status, requeues, stand_ins, tmp_path):
    run, calls = tmp_path / AWKWARD, stand_ins(srun=f"exit {status}", scontrol="")
    script = find_file(dry_run(f"run.dir={run}", f"launch.env.NOTE={AWKWARD}", "--on", "slurm"), "slurm.sh")
    assert subprocess.run(["bash", "-c", script], env=os.environ | {"SLURM_JOB_ID": "7"}).returncode == status
    assert calls()[0][-2:] == [f"{run}/job/config.yaml", AWKWARD]
    assert [call[:3] for call in calls()[1:]] == ([["scontrol", "requeue", "7"]] if requeues else [])
    assert not Path("pwned").exists()


@pytest.mark.parametrize(
    ("status", "settings", "requeued_before", "requeues"),
    [
        (1, [], 0, True),
        (143, ["launch.restarts=0"], 0, True),
        (1, ["launch.restarts=0"], 0, False),
        (1, [], 100, False),
        (0, [], 0, False),
        (2, [], 0, False),
    ],
)
def test_the_batch_script_survives_a_crash_of_the_restart_policy(
    status, settings, requeued_before, requeues, stand_ins, tmp_path
):
    timed_out_once = f"[[ -e {tmp_path}/asked ]] || {{ touch {tmp_path}/asked; exit 1; }}"
    calls = stand_ins(srun=f"exit {status}", scontrol=timed_out_once, timeout="exit 1", sleep="")
    script = find_file(dry_run(f"run.dir={tmp_path}/run", *settings, "--on", "slurm"), "slurm.sh")
    environment = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(requeued_before)}
    assert subprocess.run(["bash", "-c", script], env=environment).returncode == status
    assert sum(call[:3] == ["scontrol", "requeue", "7"] for call in calls()) == (2 if requeues else 0)
    assert "policy failed" in (tmp_path / "run/job/slurm.log").read_text()


def slurm_request(options):
    names = ("--nodes=", "--gpus-per-node=", "--cpus-per", "-c", "--mem", "--exclusive")
    return " ".join(option for option in options if option.startswith(names))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("h100-16", "--nodes=2 --gpus-per-node=8 --exclusive --mem=0"),
        ("h100-2", "--nodes=1 --gpus-per-node=2 --cpus-per-task=16 --mem=160G"),
        ("h100-12 launch.gpus_per_host=4 mesh.data=3", "--nodes=3 --gpus-per-node=4 --exclusive --mem=0"),
        ("h100-4 launch.gpus_per_host=4", "--nodes=1 --gpus-per-node=4 --exclusive --mem=0"),
        ("h100-2 launch.cpus_per_gpu=3 launch.memory_gib_per_gpu=0", "--nodes=1 --gpus-per-node=2 --cpus-per-task=6"),
        ("h100-8 launch.sbatch=[--mem-per-cpu=2G]", "--nodes=1 --gpus-per-node=8 --exclusive --mem-per-cpu=2G"),
        (
            "h100-2 launch.sbatch=[--cpus-per-gpu=3,--mem-per-gpu=9G]",
            "--nodes=1 --gpus-per-node=2 --cpus-per-gpu=3 --mem-per-gpu=9G",
        ),
    ],
)
def test_a_slurm_job_asks_for_cpus_and_memory_in_only_one_way(settings, expected):
    sent = dry_run("train.batch_size=48", *f"launch.target={settings}".split(), "--on", "slurm")
    assert slurm_request(sent["commands"][0]) == expected


@pytest.mark.parametrize(
    ("target", "sinfo", "expected"),
    [
        ("h100-16", "gpu:h100:4(S:0-1)|64|500000", "--nodes=4 --gpus-per-node=4 --exclusive --mem=0"),
        ("h100-16", "gpu:h100:4|64|500000\ngpu:a100:8|64|500000", "--nodes=4 --gpus-per-node=4 --exclusive --mem=0"),
        ("h100-16", "gpu:4|64|500000\ngpu:8|64|500000", "--nodes=2 --gpus-per-node=8 --exclusive --mem=0"),
        ("h100-2", "gpu:4,shard:32|24|256000\n(null)|2|1", "--nodes=1 --gpus-per-node=2 --cpus-per-task=12 --mem=124G"),
        ("h100-2", "gpu:8|128|1", "--nodes=1 --gpus-per-node=2 --cpus-per-task=16"),
        ("h100-2", None, "--nodes=1 --gpus-per-node=2 --cpus-per-task=16 --mem=160G"),
    ],
)
def test_a_slurm_job_is_fitted_to_the_clusters_nodes(target, sinfo, expected, stand_ins, tmp_path):
    calls = stand_ins(sbatch="echo 41", squeue="", sinfo="exit 1" if sinfo is None else f"echo '{sinfo}'")
    arguments = [f"run.dir={tmp_path}/run", "launch.sbatch=[--partition=big]", "--target", target, "--on", "slurm"]
    result = cli("submit", *LLAMA, *arguments)
    asked, sbatch, _ = calls()
    assert "--partition=big" in asked and slurm_request(sbatch) == expected
    assert f"on {expected.split()[0].removeprefix('--nodes=')} host(s)" in result.stdout


@pytest.mark.parametrize("backend", [GKE, TPU_VM], ids=["gke", "tpu-vm"])
@pytest.mark.parametrize(
    ("settings", "minutes"),
    [
        ([], 30),
        (["launch.capacity=spot"], 5),
        (["launch.capacity=spot", "checkpoint.every_minutes=30"], 30),
        (["launch.capacity=spot", "checkpoint.every_minutes=null"], None),
        (["launch.capacity=spot", "checkpoint.keep=null"], 30),
    ],
)
def test_a_spot_job_saves_often_unless_told_otherwise(backend, settings, minutes):
    stored = yaml.safe_load(find_file(dry_run("launch.target=v6e-64", *settings, *backend), "config.yaml"))
    assert stored["checkpoint"]["every_minutes"] == minutes


def as_kubernetes_expands(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", text)


JOBSETS = {
    "TPU": (["launch.target=v6e-64", "launch.slices=2", "launch.capacity=spot"], 2, 16, {"google.com/tpu": 4}),
    "GPU": (["launch.target=h100-32", "launch.service_account=trainer"], 1, 4, {"nvidia.com/gpu": 8}),
    "TCPXO": (["launch.target=h100-32", A3_MEGA], 1, 4, {"nvidia.com/gpu": 8}),
    "RDMA": (["launch.target=b200-32"], 1, 4, {"nvidia.com/gpu": 8}),
    "4 GPUs a host": (["launch.target=a100-16", "launch.gpus_per_host=4"], 1, 4, {"nvidia.com/gpu": 4}),
}


@pytest.mark.parametrize("kind", JOBSETS)
def test_a_jobset_has_a_pod_for_each_host_and_values_that_stay_text(kind):
    settings, jobs, pods, limits = JOBSETS[kind]
    sent = dry_run(*settings, *GKE, "launch.env.A=1e-3", "launch.env.B=y")
    assert all(f'value: "{text}"' in find_file(sent, "jobset.yaml") for text in ("1e-3", "y"))
    (group,) = yaml.safe_load(find_file(sent, "jobset.yaml"))["spec"]["replicatedJobs"]
    (container,) = group["template"]["spec"]["template"]["spec"]["containers"]
    assert (group["replicas"], group["template"]["spec"]["parallelism"]) == (jobs, pods)
    assert container["resources"]["limits"] == limits
    assert [command[:2] for command in sent["commands"]] == [
        ["docker", "build"],
        ["docker", "push"],
        ["kubectl", "create"],
    ]
    assert sent["commands"][1][2] == container["image"]
    assert ("jax[tpu]" in find_file(sent, "requirements.txt")) == (kind == "TPU")

    variables = {one["name"]: as_kubernetes_expands(one.get("value", "3"), {}) for one in container["env"]}
    config, *overrides = (as_kubernetes_expands(word, variables) for word in container["command"][4:])
    assert (config, variables["NOTE"]) == ("gs://bucket/My Run $(x)/job/config.yaml", AWKWARD)
    cluster = blankverse.load_config("llama3-8b", overrides).cluster
    assert (cluster.hosts, cluster.host) == ((None, None) if kind == "TPU" else (4, 3))
    assert variables[pod.RUN_DIR] == "gs://bucket/My Run $(x)"


@pytest.mark.wide
@pytest.mark.skipif("JOBSET_CRD" not in os.environ, reason="set JOBSET_CRD to kubernetes-sigs/jobset's CRD file")
@pytest.mark.parametrize("kind", JOBSETS)
def test_a_jobset_has_only_fields_of_the_published_schema(kind):
    def closed(schema):
        if not isinstance(schema, dict):
            return schema
        extra = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
        return extra | {key: closed(value) for key, value in schema.items()}

    (version,) = yaml.safe_load(Path(os.environ["JOBSET_CRD"]).read_text())["spec"]["versions"]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    jobset = yaml.safe_load(find_file(dry_run(*JOBSETS[kind][0], *GKE), "jobset.yaml"))
    validator.validate(jobset)
    jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["backofLimit"] = 0
    assert not validator.is_valid(jobset)


@pytest.mark.parametrize(
    ("backend", "answer", "state"),
    [
        (gke.Gke(), {"status": {"replicatedJobsStatus": [{"ready": 0}]}}, "pending"),
        (gke.Gke(), {"status": {"replicatedJobsStatus": [{"ready": 2}]}}, "running"),
        (gke.Gke(), {"status": {"conditions": [{"type": "Completed", "status": "True"}]}}, "finished"),
        (gke.Gke(), {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, "failed"),
        (gke.Gke(), "Error from server (NotFound)", None),
        (tpu_vm.TpuVm(), {"state": {"state": "WAITING_FOR_RESOURCES"}}, "pending"),
        (tpu_vm.TpuVm(), {"state": {"state": "ACTIVE"}}, "running"),
        (tpu_vm.TpuVm(), {"state": {"state": "SUSPENDED"}}, "preempted"),
        (tpu_vm.TpuVm(), {"state": {"state": "SUSPENDING", "stateInitiator": "USER"}}, "cancelled"),
        (tpu_vm.TpuVm(), "ERROR: NOT_FOUND: no such resource", None),
    ],
)
def test_a_schedulers_answer_becomes_a_state(backend, answer, state, stand_ins):
    script = f"echo '{answer}' >&2; exit 1" if state is None else f"echo '{json.dumps(answer)}'"
    stand_ins(kubectl=script, gcloud=script)
    assert getattr(backend.get_state(JobRecord("", "name", 1), None), "name", None) == state


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (GKE, "launch.target"),
        (["launch.target=v6e-8", "launch.slices=2", *GKE], "2 x v6e-8"),
        (["launch.target=v6e-256", "launch.capacity=reserved", *GKE], "reservation-name"),
        (["launch.target=v6e-256", *GKE, "run.dir=here"], "run.dir=here"),
        (["launch.target=v6e-256", *GKE, "data.files=books"], "reach books"),
        (["launch.target=v6e-256", *GKE, "--hosts", 2], "64 host"),
        (["launch.target=v6e-256", *TPU_VM, "launch.zone=null"], "launch.zone"),
        (["launch.target=v6e-256", *TPU_VM, "launch.zone=a,b"], "launch.zone=a,b: "),
        (["launch.target=v5p-1024", *TPU_VM], "train.batch_size=256"),
        (["launch.target=h100-12", "--on", "slurm"], "launch.gpus_per_host"),
        (["launch.target=h100-16", "--hosts", 4, "--on", "slurm"], "launch.gpus_per_host"),
        (["launch.target=h100-8", "--hosts", 3, "--on", "local"], "3 process"),
        (["launch.target=v6e-256", "launch.gpus_per_host=4", *GKE], "error: launch.gpus_per_host"),
        (["launch.target=h100-16", "launch.gpu_networks=[a,b]", *GKE], "4 networks"),
        (["launch.target=v6e-256", *TPU_VM, "launch.network=a b"], "launch.network=a b: "),
        (["launch.target=v6e-256", "--on", "slurm"], "launch.target=v6e-256"),
        (["launch.env.HF_TOKEN=the secret", "--on", "slurm"], "launch.env.HF_TOKEN"),
        (["launch.env.INDEX=https://me:the-secret@host", "--on", "slurm"], "launch.env.INDEX"),
        (["launch.packages=[nothing]", "--on", "slurm"], "launch.packages"),
        (["run.dir=az://bucket/run", "--on", "local"], "run.dir=az://bucket/run"),
        (["data.files=nothing.txt", "--on", "local"], "data.files: nothing.txt"),
        (["run.branch_from=nothing", "--on", "local"], "run.branch_from=nothing"),
    ],
)
def test_a_mistake_is_found_before_anything_is_sent(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("submit", *LLAMA, *arguments, *([] if arguments[-1] == "local" else ["--dry-run"]))
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr and "the secret" not in result.stderr
    assert not snapshot(tmp_path)


def test_the_wheels_install_and_hold_a_users_objective_but_no_hidden_file(tmp_path, monkeypatch):
    (tmp_path / "their_code/.keys").mkdir(parents=True)
    (tmp_path / "their_code/.keys/token").write_text("the secret")
    (tmp_path / "their_code/__init__.py").write_text(
        "from blankverse.objectives.causal.host import CausalHost\nclass Theirs(CausalHost): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    wheels = code.build_wheels(blankverse.load_config("gpt-tiny", ["objective.name=their_code:Theirs"]))
    for name, content in wheels.items():
        (tmp_path / name).write_bytes(content)
        assert not any("token" in one.split("/") for one in zipfile.ZipFile(tmp_path / name).namelist())
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", "site", *wheels]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True, capture_output=True)
    for name in ("their_code/__init__.py", "blankverse/configs/recipes/llama3-8b.yaml", "bin/blankverse"):
        assert (tmp_path / "site" / name).is_file()
    assert "Requires-Dist: flax" in next((tmp_path / "site").glob("blankverse-*/METADATA")).read_text()
