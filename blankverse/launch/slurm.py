"""The `slurm` backend. Options are passed to sbatch as arguments, so that no value can be parsed as a directive."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from blankverse.configs.launch import LaunchConfig
from blankverse.errors import RunError, UserError
from blankverse.launch import restarts
from blankverse.launch.code import build_snapshot
from blankverse.launch.job import Job, JobFolder, JobRecord, JobState, SchedulerBackend, Submission, run_command
from blankverse.launch.targets import Target

_SCRIPT = """#!/bin/bash
cd {cwd} || exit 2
mkdir -p {logs}
exec >>{folder}/slurm.log 2>&1
export PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}
{exports}
undecided=${{SLURM_RESTART_COUNT:-0}}
{should_restart}

# A busy controller lets requests time out.
retry() {{ "$@" || {{ sleep 2; "$@"; }} || {{ sleep 8; "$@"; }}; }}

# The warning before the time limit goes to the tasks alone. This shell gets TERM when Slurm has ended the job itself:
# on scancel; on a preemption, after which it requeues the job; or at the limit, if the tasks are still busy then.
ended_by_slurm() {{
    reason=$(retry squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%r)
    if [[ $reason == TimeLimit ]] && should_restart {preempted}; then
        retry scontrol requeue "$SLURM_JOB_ID"
    fi
    wait $tasks
    exit
}}
trap ended_by_slurm TERM
# In some versions of Slurm, srun does not inherit --cpus-per-task.
srun --wait={grace} --cpu-bind=none ${{SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}} \\
    bash -c 'exec "${{@:2}}" >>"$1/host-$SLURM_PROCID.log" 2>&1' task {logs} {train} &
tasks=$!
wait $tasks
status=$?
trap '' TERM # Requeueing sends one.
echo "$(date -Is): the tasks ended with status $status"
if should_restart "$status"; then
    retry scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""

# While the restart policy is failing, the only available count is Slurm's, which covers the job's whole life.
_MAX_UNDECIDED = 100

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "RESV_DEL_HOLD")
_ENDED = {"COMPLETED": "finished", "CANCELLED": "cancelled", "PREEMPTED": "preempted"}
_CPUS_PER_GPU = 8


class Slurm(SchedulerBackend):
    shares_disk = True

    def describe(self, job: Job) -> Submission:
        folder, launch = job.folder, job.config.launch
        if job.target is not None and job.target.is_tpu:
            raise UserError(f"launch.target={job.target} is a TPU. Submit it --on gke or --on tpu-vm.")
        code, files = build_snapshot(job.config, folder.on_disk)
        python = [sys.executable, "-P"]
        paths = {"cwd": Path.cwd(), "folder": folder.on_disk, "logs": folder.logs_on_disk, "code": code}
        files[script := folder.on_disk / "slurm.sh"] = _SCRIPT.format(
            **{name: shlex.quote(str(path)) for name, path in paths.items()},
            exports=job.exports(),
            grace=job.config.cluster.silence_seconds,
            train=shlex.join([*python, *job.train_arguments()]),
            should_restart=restarts.make_shell_function(python, folder, launch.restarts, "job", _MAX_UNDECIDED),
            preempted=restarts.PREEMPTED,
        )
        options = [f"--job-name={folder.name}", f"--ntasks={job.hosts}", "--output=/dev/null", "--export=ALL"]
        options += ["--requeue", f"--signal=TERM@{launch.notice_seconds}"]
        if job.target is not None:
            options += _resource_options(job.target, launch)
        return Submission(files, [["sbatch", "--parsable", *options, *launch.sbatch, str(script)]])

    def fit_to_cluster(self, job: Job) -> list[str]:
        return [] if job.target is None else _fit_to_nodes(job.target, job.config.launch)

    def identify(self, output: str) -> tuple[str, list[str]]:
        number, _, cluster = output.strip().splitlines()[-1].partition(";")
        return number, [f"--clusters={cluster}"] if cluster else []

    def get_state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        options = ["--noheader", "--states=all", f"--jobs={record.id}", "--format=%T|%j|%r", *record.place]
        lines = run_command("squeue", *options, unless="Invalid job id").splitlines()
        name, job_name, reason = next((line.split("|", 2) for line in lines if "|" in line), ("", "", ""))
        if job_name != folder.name:  # Slurm has forgotten the job, or has reused its id.
            return None
        detail = f"Slurm job {record.id}: {name}" + ("" if reason == "None" else f" ({reason})")
        if name in ("RUNNING", "COMPLETING", "SIGNALING"):
            return JobState("running", detail)
        return JobState("pending" if name in _WAITING else _ENDED.get(name, "failed"), detail)

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        run_command("scancel", *record.place, record.id)


class _Node(NamedTuple):
    gres: str
    gpus: int
    cpus: int
    memory_mib: int


def _resource_options(target: Target, launch: LaunchConfig) -> list[str]:
    """Build sbatch's options for nodes, GPUs, CPUs and memory. By default, Slurm gives a task only one CPU.

    Resources that the user requests in `launch.sbatch` are omitted, since Slurm rejects conflicting requests.
    """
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


def _fit_to_nodes(target: Target, launch: LaunchConfig) -> list[str]:
    """Query Slurm's nodes, and return overrides for the defaults that exceed their resources."""
    nodes = _list_gpu_nodes(launch.sbatch)
    nodes = [node for node in nodes if target.family.partition("-")[0] in node.gres.lower()] or nodes
    if not nodes:
        return []
    max_gpus = max(node.gpus for node in nodes)
    if launch.gpus_per_host is None and max_gpus < target.devices_per_host:
        return [f"launch.gpus_per_host={max_gpus}"]
    if target.devices_per_host == target.gpus_per_host:
        return []
    # Request no more than the GPUs' fraction of a node, so that its other GPUs stay usable.
    nodes = [node for node in nodes if node.gpus >= min(max_gpus, target.devices_per_host)]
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


def _list_gpu_nodes(sbatch: Sequence[str]) -> list[_Node]:
    """List each kind of GPU node in the job's partition, or in all if it names none."""
    place = [f"--partition={os.environ['SBATCH_PARTITION']}"] if "SBATCH_PARTITION" in os.environ else []
    place += [option for option in sbatch if re.match(r"--partition=|-p.|--clusters=|-M.", option)]
    try:
        listing = run_command("sinfo", "--noheader", "--exact", "--format=%G|%c|%m", *place)
    except (UserError, RunError):  # Some sites hide their nodes. Keep the defaults, and let sbatch check them.
        return []
    nodes = []
    for gres, cpus, memory in re.findall(r"^(.*)\|(\d+)\+?\|(\d+)", listing, re.MULTILINE):
        # As in gpu:4 or gpu:h100:4(S:0-1).
        if gpus := sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", gres))):
            nodes.append(_Node(gres, gpus, int(cpus), int(memory)))
    return nodes
