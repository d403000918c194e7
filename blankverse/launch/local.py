"""The `local` backend: processes on this machine, under a supervisor that outlives the command."""

import contextlib
import os
import signal
import sys

from blankverse.checkpoint.locks import is_held
from blankverse.errors import UserError
from blankverse.launch.code import build_snapshot
from blankverse.launch.job import Job, JobFolder, JobRecord, JobState, SchedulerBackend, Submission
from blankverse.storage.files import json_bytes, read_json


class Local(SchedulerBackend):
    shares_disk = True

    def describe(self, job: Job) -> Submission:
        target = job.target
        if target is not None and (target.hosts > 1 or target.devices % job.hosts or (target.is_tpu and job.hosts > 1)):
            raise UserError(f"launch.target={target} cannot be run as {job.hosts} process(es) of one machine.")
        code, files = build_snapshot(job.config, job.folder.on_disk)
        path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
        environment = job.environment() | {"PYTHONPATH": path}
        # Processes cannot share accelerators, so each gets its part of the target's GPUs, or else runs on the CPU.
        if job.hosts > 1 and target is None:
            environment["JAX_PLATFORMS"] = "cpu"
        gpus = target.devices // job.hosts if target is not None and job.hosts > 1 else 0
        supervisor_config = {
            "command": [sys.executable, "-P", *job.train_arguments()],
            "hosts": job.hosts,
            "gpus_a_host": gpus,
            "restarts": job.config.launch.restarts,
            "grace_seconds": job.config.launch.notice_seconds,
            "environment": environment,
        }
        files[job.folder.on_disk / "local.json"] = json_bytes(supervisor_config).decode()
        return Submission(files, [[sys.executable, "-m", "blankverse.launch.supervisor", str(job.folder.run)]])

    def identify(self, output: str) -> tuple[str, list[str]]:
        return output.strip(), []

    def get_state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        """Check the supervisor's lock, since its process id may have been reused."""
        if not is_held(folder.on_disk / "supervisor.lock"):
            return None
        if not (processes := folder.on_disk / "processes.json").exists():
            return JobState("running")
        started = read_json(processes)
        return JobState("running", f"attempt {started['attempt']}, process(es) {', '.join(map(str, started['hosts']))}")

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        holder = (folder.on_disk / "supervisor.lock").read_text()
        if not holder:  # The supervisor has just exited.
            return
        if holder != f"{record.id} {os.uname().nodename}":
            raise UserError(f"the job runs on {holder.partition(' ')[2]}. Cancel it there.")
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(record.id), signal.SIGTERM)
