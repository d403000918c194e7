"""The `slurm` back end. Options go to sbatch as arguments, where no value can be read as a directive."""

import shlex
import sys
from pathlib import Path

from blankverse.errors import UserError
from blankverse.launch import restarts, slurm_resources
from blankverse.launch.code import snapshot
from blankverse.launch.job import Job, JobFolder, JobRecord, JobState, SchedulerBackend, Submission, run_command
from blankverse.storage.files import is_remote

_SCRIPT = """#!/bin/bash
cd {directory} || exit 2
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

_MAX_UNDECIDED = 100
"""While the restart policy fails, the only count at hand is Slurm's, which covers the job's whole life."""

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SUSPENDED", "RESV_DEL_HOLD")
_ENDED = {"COMPLETED": "finished", "CANCELLED": "cancelled", "PREEMPTED": "preempted"}


class Slurm(SchedulerBackend):
    def describe(self, job: Job) -> Submission:
        folder, launch = job.folder, job.config.launch
        if is_remote(folder.path):
            raise UserError("a Slurm job keeps its script and logs in the run folder. Put run.dir on a shared disk.")
        if job.target is not None and job.target.is_tpu:
            raise UserError(f"launch.target={job.target} is a TPU. Submit it --on gke or --on tpu-vm.")
        code, files = snapshot(job.config, folder.path)
        python = [sys.executable, "-P"]
        paths = {"directory": Path.cwd(), "folder": folder.path, "logs": folder.logs, "code": code}
        files[folder.path / "slurm.sh"] = _SCRIPT.format(
            **{name: shlex.quote(str(path)) for name, path in paths.items()},
            exports=job.exports(),
            grace=job.config.cluster.silence_seconds,
            train=shlex.join([*python, *job.train_arguments()]),
            should_restart=restarts.shell_function(python, folder, launch.restarts, "job", _MAX_UNDECIDED),
            preempted=restarts.PREEMPTED,
        )
        options = [f"--job-name={folder.name}", f"--ntasks={job.hosts}", "--output=/dev/null", "--export=ALL"]
        options += ["--requeue", f"--signal=TERM@{launch.notice_seconds}"]
        if job.target is not None:
            options += slurm_resources.resource_options(job.target, launch)
        return Submission(files, [["sbatch", "--parsable", *options, *launch.sbatch, str(folder.path / "slurm.sh")]])

    def cluster_settings(self, job: Job) -> list[str]:
        return [] if job.target is None else slurm_resources.cluster_settings(job.target, job.config.launch)

    def identify(self, output: str) -> tuple[str, list[str]]:
        number, _, cluster = output.strip().splitlines()[-1].partition(";")
        return number, [f"--clusters={cluster}"] if cluster else []

    def state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        options = ["--noheader", "--states=all", f"--jobs={record.id}", "--format=%T|%j|%r", *record.place]
        lines = (run_command("squeue", *options, unless="Invalid job id") or "").splitlines()
        name, job_name, reason = next((line.split("|", 2) for line in lines if "|" in line), ("", "", ""))
        if job_name != folder.name:  # Forgotten, or the number has been used again.
            return None
        detail = f"Slurm job {record.id}: {name}" + ("" if reason == "None" else f" ({reason})")
        if name in ("RUNNING", "COMPLETING", "SIGNALING"):
            return JobState("running", detail)
        return JobState("pending" if name in _WAITING else _ENDED.get(name, "failed"), detail)

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        run_command("scancel", *record.place, record.id)
