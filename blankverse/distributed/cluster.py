"""Finding the other hosts of a job. Clusters are detected from environment variables, without using the network."""

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blankverse.configs.schema import ClusterConfig


@dataclass(frozen=True)
class Cluster:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of `jax.distributed.initialize`, which detects any that are missing."""


def detect_cluster(config: ClusterConfig, environment: Mapping[str, str] = os.environ) -> Cluster | None:
    """Return the cluster that this process belongs to, or None for a single-process job."""
    if config.coordinator is not None:
        if config.hosts == 1:
            return None
        given = {"coordinator_address": config.coordinator, "num_processes": config.hosts, "process_id": config.host}
        if config.coordinator.startswith(("127.", "localhost:")):
            given["coordinator_bind_address"] = config.coordinator  # By default it listens on every interface.
        return Cluster("the settings", given | {"cluster_detection_method": "deactivate"})
    if _is_tpu_pod(environment):
        return Cluster("TPU")
    # The batch script itself has the job's variables but not a step's, and is one process.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        gpus = _assign_slurm_gpus(environment)
        return Cluster("Slurm", {"cluster_detection_method": "slurm", "local_device_ids": gpus})
    is_indexed_job = {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys()
    if is_indexed_job and _count_tpu_hosts(environment) != 1:
        return Cluster("Kubernetes")
    return None


def count_allocated_gpus(environment: Mapping[str, str] = os.environ) -> int | None:
    """Return the number of GPUs that Slurm has allocated to this step, assuming that its nodes are identical."""
    if "SLURM_GPUS_ON_NODE" not in environment or environment.get("JAX_PLATFORMS") == "cpu":
        return None
    return int(environment["SLURM_GPUS_ON_NODE"]) * int(environment.get("SLURM_STEP_NUM_NODES", 1))


def _is_tpu_pod(environment: Mapping[str, str]) -> bool:
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu") or importlib.util.find_spec("libtpu") is None:
        return False
    if (hosts := _count_tpu_hosts(environment)) is not None:
        return hosts > 1
    # A TPU VM says how many hosts it has only through its metadata service, which JAX asks.
    return _has_tpu_chips() and "TPU_SKIP_MDS_QUERY" not in environment


def _count_tpu_hosts(environment: Mapping[str, str]) -> int | None:
    """Count the hosts of a TPU job from its variables. Return None if they do not tell, or if there is no TPU."""
    workers = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    if workers:
        return len(workers.split(",")) * int(environment.get("MEGASCALE_NUM_SLICES") or 1)
    # GKE's webhook lists the workers only for a Job of several pods.
    if "KUBERNETES_SERVICE_HOST" in environment and _has_tpu_chips():
        return 1
    return None


def _has_tpu_chips() -> bool:
    # Other devices can be bound to VFIO too, so ask the PCI bus, as JAX does.
    from jax._src.hardware_utils import num_available_tpu_chips_and_device_id

    return num_available_tpu_chips_and_device_id()[0] > 0


def _assign_slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return this task's part of the visible GPUs. By default JAX takes only one, even if the task has eight."""
    visible = len([name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    if not visible:
        return None
    # As in "2(x3),1": two tasks on each of three nodes, and then one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))][int(environment["SLURM_NODEID"])]
    if visible < max(tasks, int(environment.get("SLURM_GPUS_ON_NODE", 0))):
        return list(range(visible))  # Slurm has already bound each task to its own.
    task = int(environment["SLURM_LOCALID"])
    return list(range(task * visible // tasks, (task + 1) * visible // tasks))
