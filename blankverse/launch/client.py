"""Submitting a job to a scheduler, and monitoring or canceling it through its run folder."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.loader import is_resolved, read_yaml, to_yaml, with_overrides
from blankverse.configs.schema import STALL_SECONDS, Config
from blankverse.data_pipeline.discovery import locate
from blankverse.errors import RunError, UserError
from blankverse.launch import cloud
from blankverse.launch.gke import Gke
from blankverse.launch.job import (
    ACTIVE_STATES,
    Job,
    JobFolder,
    JobRecord,
    JobState,
    SchedulerBackend,
    Submission,
    run_command,
)
from blankverse.launch.local import Local
from blankverse.launch.restarts import PREEMPTED, record_outcome
from blankverse.launch.slurm import Slurm
from blankverse.launch.target_checks import check_target
from blankverse.launch.targets import Target
from blankverse.launch.tpu_vm import TpuVm
from blankverse.objectives.registry import Objective
from blankverse.storage.files import list_folder, make_folder, read_json, write_file

logger = logging.getLogger(__name__)

BACKENDS: dict[str, SchedulerBackend] = {"local": Local(), "slurm": Slurm(), "gke": Gke(), "tpu-vm": TpuVm()}

_SECONDS_BETWEEN_POLLS = {"local": 0.5, "slurm": 5, "gke": 30, "tpu-vm": 60}
_MAX_FAILED_POLLS = 10
_RELEASE_SECONDS = 600  # How long the hosts of a finished job have to release themselves.


def describe_job(objective: Objective, on: str, hosts: int | None) -> tuple[Job, Submission]:
    """Build the job and its submission for the backend `on`, without reading data or contacting any service."""
    config, launch = objective.config, objective.config.launch
    if config.cluster.coordinator is not None:
        raise UserError("submit connects the hosts itself. Leave out cluster.coordinator, .hosts and .host.")
    target = None if launch.target is None else Target.from_name(launch.target, launch.slices, launch.gpus_per_host)
    settings = [f"cluster.stall_seconds={config.cluster.stall_seconds or STALL_SECONDS}"]
    if on in ("gke", "tpu-vm"):
        settings += cloud.spot_settings(config)
    if target is not None:
        if on != "local" and hosts not in (None, target.hosts):
            hint = "Leave --hosts out" if target.is_tpu else "Leave --hosts out, or set launch.gpus_per_host"
            raise UserError(f"launch.target={target} has {target.hosts} host(s), not {hosts}. {hint}.")
        # Only the last step is sure to be ahead. `check_data` reads the run, and checks the others that are.
        check_target(objective.timeline, target, after_step=config.train.steps - 1)
        settings.append(f"cluster.devices={config.cluster.devices or target.devices}")
    hosts = hosts or (target.hosts if target else 1)
    job = Job(with_overrides(config, settings), JobFolder(config.run.dir), hosts, target)
    check_run_path(job.folder.run, "run.dir")
    submission = BACKENDS[on].describe(job)
    return job, Submission({job.folder.config: to_yaml(job.config)} | submission.files, submission.commands)


def check_data(config: Config) -> Config:
    """Check the tokenizer and the data as a host would, without reading text. Return the config that hosts must get."""
    from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
    from blankverse.trainer.inputs import locate_data
    from blankverse.trainer.resume import find_parent, read_resumed_metadata

    objective = Objective.of(config)
    saved_steps = RunFolder(config.run.dir).saved_steps()
    if (continued := read_resumed_metadata(objective, saved_steps)) is None:
        if parent := find_parent(objective):
            continued, saved_steps = parent.metadata, [parent.origin.step]
        if config.data.tokenizer is not None:
            read_tokenizer(config.data.tokenizer)
    if (name := config.launch.target) is not None:
        target = Target.from_name(name, config.launch.slices, config.launch.gpus_per_host)
        check_target(objective.timeline, target, max(saved_steps, default=0))
    locate_data(objective.config, is_new=continued is None, is_labeled=objective.has_own_loader)
    # The hosts read a resolved config, in which a default cannot be distinguished from a user's value.
    return objective.with_stored_settings(continued.config if continued else None).config


def check_dry_run(config: Config) -> None:
    """Run `check_data`. If that would need a bucket without credentials, only list the files that are elsewhere."""
    paths = [config.run.dir, config.data.tokenizer, *cloud.list_inputs(config)]
    if not (unchecked := [path for path in paths if path and not cloud.has_credentials(path)]):
        check_data(config)
        return
    logger.info("Not checked, for lack of credentials on this machine: %s", ", ".join(unchecked))
    config.data.require_files()
    for files, section in config.data.all_sets().values():
        if checked := tuple(name for name in files.files or () if name not in unchecked):
            locate(files.model_copy(update={"files": checked}), section)


def submit(job: Job, submission: Submission, on: str) -> JobRecord:
    """Submit a job. Errors that a host would find at start-up are raised here, before the job is queued."""
    folder, backend = job.folder, BACKENDS[on]
    earlier = JobRecord.read(folder) if folder.record.exists() else None
    if state := find_active_state(folder):
        raise UserError(f"{folder.run} has a job that is {state.name}. End it with `blankverse cancel {folder.run}`.")
    RunFolder(folder.run).check_usable()
    names = list_folder(folder.path)
    if names and not (folder.config.name in names and is_resolved(read_yaml(folder.config))):
        raise UserError(f"{folder.path} was not written by `submit`, which would overwrite it. Choose another run.dir.")
    config = check_data(job.config)
    if settings := backend.fit_to_cluster(job):
        logger.info("For this cluster: %s", " ".join(settings))
    if settings or config != job.config:
        objective = Objective.of(with_overrides(config, settings))
        job, submission = describe_job(objective, on, None if settings else job.hosts)

    if earlier is not None:
        BACKENDS[earlier.backend].clear(earlier, folder)
    for path, content in submission.files.items():
        make_folder(path.parent, "run.dir")
        write_file(path, content)
    for path in [folder.outcome, *folder.path.glob("faults-*.json")]:
        path.unlink(missing_ok=True)

    # If the job's name is known in advance, record it first, so that an interruption cannot leave the job unrecorded.
    if known := backend.locate(job):
        JobRecord(on, folder.name, job.hosts, known).write(folder)
    output = ""
    for command in submission.commands:
        logger.info("Running %s", " ".join(command[:2]) if on != "local" else "the supervisor")
        output = run_command(*command)
    job_id, place = backend.identify(output) or (folder.name, known)
    record = JobRecord(on, job_id, job.hosts, place)
    record.write(folder)
    return record


class JobStatus(NamedTuple):
    """A job's state. `exit_status` is None while the job is active."""

    record: JobRecord
    state: JobState
    exit_status: int | None


def get_status(folder: JobFolder) -> JobStatus:
    record = JobRecord.read(folder)
    state = BACKENDS[record.backend].get_state(record, folder)
    exit_status = None
    # The outcome that the job recorded outlives the scheduler's record, and has more detail.
    if (state is None or state.name not in ACTIVE_STATES) and folder.outcome.exists():
        outcome = read_json(folder.outcome)
        state, exit_status = JobState(outcome["state"], outcome["detail"]), outcome["status"]
    elif folder.outcome.exists() and state is not None:
        state = JobState(state.name, f"{state.detail}; it has ended, and still holds its hosts")
    state = state or JobState("failed", "the job is gone and recorded no outcome; see the logs")
    if exit_status is None and state.name not in ACTIVE_STATES:
        exit_status = {"finished": 0, "failed": 1}.get(state.name, PREEMPTED)
    return JobStatus(record, state, exit_status)


def find_active_state(folder: JobFolder) -> JobState | None:
    """Return the state of the run's job, if it has one that is queued or running."""
    state = get_status(folder).state if folder.record.exists() else None
    return state if state and state.name in ACTIVE_STATES else None


def read_logs(folder: JobFolder, host: int | None) -> str:
    record = JobRecord.read(folder)
    return BACKENDS[record.backend].read_logs(record, folder, host)


def read_earlier_log(folder: JobFolder) -> str:
    """Read the previous job's log. A new job appends to it, so this part must not be shown as the new job's output."""
    try:
        return read_logs(folder, None)
    except (UserError, RunError, OSError):
        return ""


def cancel(folder: JobFolder) -> JobStatus:
    """Cancel a job and wait for it. The hosts get SIGTERM and save first, but deleted TPU VMs may not have time to."""
    before = get_status(folder)
    backend = BACKENDS[before.record.backend]
    if before.state.name not in (*ACTIVE_STATES, "preempted"):
        return before
    had_ended = folder.outcome.exists()
    if not had_ended:  # Record it first, or `submit --wait` could mistake the cancellation for a preemption.
        record_outcome(folder, "cancelled", "", PREEMPTED)
    try:
        backend.cancel(before.record, folder)
    except (UserError, RunError):
        if not had_ended:
            folder.outcome.unlink()  # The job is still running.
        raise
    while (state := backend.get_state(before.record, folder)) is not None and state.name in ACTIVE_STATES:
        time.sleep(1)
    return get_status(folder)


def follow(
    folder: JobFolder, host: int | None, show: Callable[[str], None], *, shown: str = "", is_owner: bool = True
) -> JobStatus:
    """Pass new log text to `show` until the job ends. With `is_owner`, also release hosts that outlive the job."""
    record = JobRecord.read(folder)
    failures, ended_at, has_polled = 0, math.inf, False
    while True:
        try:
            now = get_status(folder)
            with contextlib.suppress(FileNotFoundError):
                text = read_logs(folder, host)
                show(text.removeprefix(shown))
                shown = text
            if now.exit_status is not None:
                return now
            ended_at = min(ended_at, time.monotonic() if folder.outcome.exists() else math.inf)
            if is_owner and time.monotonic() > ended_at + _RELEASE_SECONDS:
                return cancel(folder)  # The hosts failed to release themselves.
            failures, has_polled = 0, True
        except Exception as error:  # Bucket clients raise many types of error, and may report a file as missing.
            is_final = isinstance(error, BrokenPipeError) or (isinstance(error, UserError) and not has_polled)
            if is_final or (failures := failures + 1) > _MAX_FAILED_POLLS:
                raise
            logger.warning("%s", error)
        time.sleep(_SECONDS_BETWEEN_POLLS[record.backend])
