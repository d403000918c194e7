"""The nodes, GPUs, CPUs and memory that a Slurm job asks for. Unless asked, Slurm gives a task a single CPU."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from blankverse.configs.launch import LaunchConfig
from blankverse.errors import RunError, UserError
from blankverse.launch.job import run_command
from blankverse.launch.targets import Target

_CPUS_PER_GPU = 8


class _Node(NamedTuple):
    gres: str
    gpus: int
    cpus: int
    memory_mib: int


def resource_options(target: Target, launch: LaunchConfig) -> list[str]:
    """Build sbatch's options. Whatever the user asks for is left out, since Slurm refuses two ways of asking."""
    gpus = target.devices_per_host
    is_whole_node = gpus == target.gpus_per_host
    options = [f"--nodes={target.hosts}", "--ntasks-per-node=1", f"--gpus-per-node={gpus}"]
    if is_whole_node:
        options.append("--exclusive")
    elif not _is_given(launch.sbatch, r"-c|--cpus-per-|--exclusive") and (cpus := _cpus_per_gpu(launch)):
        options.append(f"--cpus-per-task={cpus * gpus}")
    memory_variables = {f"SBATCH_MEM_PER_{unit}" for unit in ("NODE", "CPU", "GPU")}
    if not _is_given(launch.sbatch, r"--mem(=|-per-)") and not memory_variables & os.environ.keys():
        if is_whole_node and launch.memory_gib_per_gpu is None:
            options.append("--mem=0")
        elif memory := _memory_gib_per_gpu(target, launch):
            options.append(f"--mem={memory * gpus}G")
    return options


def cluster_settings(target: Target, launch: LaunchConfig) -> list[str]:
    """Ask Slurm about its nodes, and return overrides for the defaults that they are too small for."""
    nodes = _gpu_nodes(launch.sbatch)
    nodes = [node for node in nodes if target.family.partition("-")[0] in node.gres.lower()] or nodes
    if not nodes:
        return []
    most = max(node.gpus for node in nodes)
    if launch.gpus_per_host is None and most < target.devices_per_host:
        return [f"launch.gpus_per_host={most}"]
    if target.devices_per_host == target.gpus_per_host:
        return []
    # No more than the GPUs' share of a node, so that its other GPUs stay usable.
    nodes = [node for node in nodes if node.gpus >= min(most, target.devices_per_host)]
    cpus = min(node.cpus // node.gpus for node in nodes)
    memory = min(node.memory_mib // node.gpus // 1024 for node in nodes)
    settings = []
    if launch.cpus_per_gpu is None and cpus < _cpus_per_gpu(launch):
        settings.append(f"launch.cpus_per_gpu={cpus}")
    if launch.memory_gib_per_gpu is None and memory < _memory_gib_per_gpu(target, launch):
        settings.append(f"launch.memory_gib_per_gpu={memory}")
    return settings


def _cpus_per_gpu(launch: LaunchConfig) -> int:
    return _CPUS_PER_GPU if launch.cpus_per_gpu is None else launch.cpus_per_gpu


def _memory_gib_per_gpu(target: Target, launch: LaunchConfig) -> int:
    """Default to the GPU's own memory, since a checkpoint copies the state to the host."""
    return round(target.chip.memory_gib) if launch.memory_gib_per_gpu is None else launch.memory_gib_per_gpu


def _is_given(options: Sequence[str], pattern: str) -> bool:
    return any(re.match(pattern, option) for option in options)


def _gpu_nodes(sbatch: Sequence[str]) -> list[_Node]:
    """List each kind of GPU node in the job's partition, or in all if it names none."""
    place = [f"--partition={os.environ['SBATCH_PARTITION']}"] if "SBATCH_PARTITION" in os.environ else []
    place += [option for option in sbatch if re.match(r"--partition=|-p.|--clusters=|-M.", option)]
    try:
        listing = str(run_command("sinfo", "--noheader", "--exact", "--format=%G|%c|%m", *place))
    except (UserError, RunError):  # Some sites hide their nodes. The defaults stand, and sbatch judges them.
        return []
    nodes = []
    for gres, cpus, memory in re.findall(r"^(.*)\|(\d+)\+?\|(\d+)", listing, re.MULTILINE):
        # As in gpu:4 or gpu:h100:4(S:0-1).
        if gpus := sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", gres))):
            nodes.append(_Node(gres, gpus, int(cpus), int(memory)))
    return nodes
