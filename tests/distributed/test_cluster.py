"""Finding the hosts from a cluster's variables, and laying a mesh over them."""

import importlib.util

import jax
import pytest

import blankverse
from blankverse import UserError
from blankverse.configs.schema import ClusterConfig
from blankverse.distributed import cluster
from blankverse.distributed.cluster import detect_cluster
from blankverse.distributed.hosts import initialize_distributed
from blankverse.launch.gke import build_jobset
from blankverse.launch.job import Job, JobFolder
from blankverse.launch.targets import Target
from blankverse.parallel.axes import resolve_mesh_shape

EIGHT = "0,1,2,3,4,5,6,7"
INDEXED_JOB = {"KUBERNETES_SERVICE_HOST": "c", "JOB_COMPLETION_INDEX": "0"}
SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NODEID": "1", "SLURM_GPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("tasks", "task", "visible", "gpus"),
    [
        ("1(x4)", 0, EIGHT, list(range(8))),
        ("1,2,1", 1, EIGHT, [4, 5, 6, 7]),
        ("8(x2)", 5, EIGHT, [5]),
        ("8(x2)", 5, "5", [0]),
        ("2(x2)", 1, "4,5,6,7", [0, 1, 2, 3]),
        ("2(x2)", 1, "", None),
    ],
)
def test_a_slurm_task_takes_its_whole_share_of_the_nodes_gpus(tasks, task, visible, gpus):
    own = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(task), "CUDA_VISIBLE_DEVICES": visible}
    assert detect_cluster(ClusterConfig(), SLURM | own).arguments["local_device_ids"] == gpus


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "JAX_PLATFORMS": "cpu"}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "JAX_PLATFORMS": "cpu"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "KUBERNETES_SERVICE_HOST": "c", "JOB_COMPLETION_INDEX": "1"}, "TPU"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "TPU"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "1"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a", "TPU_PROCESS_ADDRESSES": "a:8471,a:8472"}, "TPU"),
        ({"KUBERNETES_SERVICE_HOST": "c", "JAX_PLATFORMS": "cuda"}, None),
        ({"KUBERNETES_SERVICE_HOST": "c", "JOB_COMPLETION_INDEX": "1", "JAX_PLATFORMS": "cuda"}, "Kubernetes"),
    ],
)
def test_a_cluster_is_known_by_its_variables(environment, name, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu" or None)
    assert getattr(detect_cluster(ClusterConfig(), environment), "name", None) == name


@pytest.mark.parametrize("target", ["v5e-1", "v6e-8", "v5p-8", "h100-1", "h100-8"])
def test_the_only_pod_of_a_submitted_jobset_looks_for_no_other_host(target, monkeypatch):
    config, hardware = blankverse.load_config("gpt-tiny"), Target.from_name(target)
    (group,) = build_jobset(Job(config, JobFolder("run"), 1, hardware), hardware, "image")["spec"]["replicatedJobs"]
    job = group["template"]["spec"]
    assert (group["replicas"], job["completions"], job["completionMode"]) == (1, 1, "Indexed")
    (container,) = job["template"]["spec"]["containers"]
    overrides = [word.replace("$(HOST)", "0") for word in container["command"] if word.startswith("cluster.")]
    settings = blankverse.load_config("gpt-tiny", overrides).cluster
    monkeypatch.setattr(cluster, "_has_tpu_chips", lambda: hardware.is_tpu)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu" or None)
    for variables in (
        {},
        {"TPU_SKIP_MDS_QUERY": "true"},
        {"TPU_SKIP_MDS_QUERY": "true", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"},
        {"TPU_WORKER_HOSTNAMES": "job-hosts-0-0.job", "TPU_PROCESS_ADDRESSES": "job-hosts-0-0.job:8471"},
        {"TPU_WORKER_HOSTNAMES": "localhost", "JAX_PLATFORMS": "cpu"},
    ):
        assert detect_cluster(settings, INDEXED_JOB | variables) is None, variables


def test_a_tpu_vm_leaves_it_to_jax_to_count_its_hosts(monkeypatch):
    monkeypatch.setattr(cluster, "_has_tpu_chips", lambda: True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu" or None)
    assert detect_cluster(ClusterConfig(), {}).name == "TPU"


def test_devices_that_span_another_number_of_hosts_are_refused(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with (
        pytest.raises(UserError, match=r"1 host.*span 2"),
        initialize_distributed(ClusterConfig(stall_seconds=600)),
    ):
        pass


def test_an_unexpected_number_of_devices_stops_the_run(job, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"8 cpu.*cluster\.devices.* 64"):
        blankverse.train(job("cluster.devices=64"))
    monkeypatch.delenv("JAX_PLATFORMS")  # JAX has read it by now.
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    with pytest.raises(UserError, match=r"Slurm.* 4"):
        blankverse.train(job())
    assert not (tmp_path / "run").exists()


def test_only_data_parallelism_crosses_slices():
    def shape(*overrides):
        return list(resolve_mesh_shape(blankverse.load_config("llama3-8b", overrides), 256, 4, ""))

    assert shape() == [4, 64, 1, 1, 1]
    assert shape("mesh.data=-1", "mesh.fsdp=8", "mesh.tensor=2") == [16, 8, 1, 1, 2]
    with pytest.raises(UserError, match="4 slices"):
        shape("mesh.data=2", "mesh.fsdp=128")
