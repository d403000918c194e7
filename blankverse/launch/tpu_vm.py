"""The `tpu-vm` backend: a queued resource whose hosts install the code, train, and then release the slice.

A notice reaches the trainer in two ways. Before maintenance, Autocheckpoint sends SIGTERM to the process that holds the
TPU. On a shutdown, such as a spot preemption, systemd signals only the runner of the start-up script (its unit has
KillMode=process), so a shutdown script passes the signal on and keeps the network up until the trainer has saved.
"""

import shlex
from pathlib import Path

from blankverse.errors import UserError
from blankverse.launch import cloud, code, restarts
from blankverse.launch.job import (
    Job,
    JobFolder,
    JobRecord,
    JobState,
    SchedulerBackend,
    Submission,
    run_command,
    run_for_json,
)
from blankverse.launch.targets import Target

_QUEUE = ("gcloud", "compute", "tpus", "queued-resources")
_CREATE = ("gcloud", "alpha", *_QUEUE[1:], "create")  # Only the alpha command has --autocheckpoint-enabled.
_NOT_FOUND = "NOT_FOUND"
_STATES = {"ACTIVE": "running", "FAILED": "failed", "SUSPENDING": "preempted", "SUSPENDED": "preempted"}

_STARTUP_SCRIPT = """#!/bin/bash
# Every host runs this as root, each time that it boots.
mkdir -p "${{BLANKVERSE_HOME:=/opt/blankverse}}" && cd "$BLANKVERSE_HOME" || exit 1
export HOME=$PWD
exec >>host.log 2>&1
ulimit -n 100000 # The coordinator has a socket for each host.
{exports}
upload_log() {{ gcloud storage cp host.log {logs}/"$(hostname)".log >/dev/null 2>&1; }}
while sleep 60; do upload_log; done &
uploader=$!

# The machine is shutting down: let the trainer save, and keep the slice.
shut_down() {{
    trap '' TERM
    if [[ $trainer ]]; then
        kill -TERM "$trainer"
        wait "$trainer"
    fi
    upload_log
    exit
}}
trainer=
trap shut_down TERM
trap 'kill $uploader; rm -f startup.pid' EXIT
echo $$ >startup.pid

# Unlike a plain sleep, it does not delay the trap.
pause() {{ sleep "$1" & wait $!; }}

retry() {{
    for seconds in 15 30 60 120 240; do
        "$@" && return
        pause $seconds
    done
    "$@"
}}

# A host that has rebooted keeps what it installed, so it needs no package index to resume.
install() {{
    [[ -e {name}/installed ]] && return
    gcloud storage cp --recursive {code} . &&
        python3 -m pip install --quiet --upgrade --target installer uv &&
        installer/bin/uv venv --quiet --allow-existing --python {python} venv &&
        installer/bin/uv pip install --quiet --python venv --requirement {name}/requirements.txt {name}/*.whl &&
        sync --file-system . && touch {name}/installed
}}

fetch_secret() {{
    local value
    value=$(gcloud secrets versions access latest --secret="$1") && export "$1=$value"
}}

# Records the state, the detail and the exit status, where the restart policy could not.
record_outcome() {{
    printf '{{"state": "%s", "detail": "%s", "status": %d}}\\n' "$@" >outcome.json
    retry gcloud storage cp outcome.json {outcome}
}}

undecided=0
{should_restart}

if retry install{secrets}; then
    while true; do
        venv/bin/python {train} &
        trainer=$!
        wait $trainer
        status=$? trainer=
        should_restart $status || break
        pause 30 # Maintenance begins once the TPU is free, and a bucket that has failed needs time.
    done
    if (( undecided && status == 0 )); then
        record_outcome finished "" 0
    elif (( undecided )); then
        record_outcome failed "the trainer and the restart policy both failed; see the logs" $((status == 2 ? 2 : 1))
    fi
else
    record_outcome failed "a host could not install the job; see the logs" 1
fi
upload_log
pause 60 # For the other hosts' logs.
until {delete}; do pause 60; done
"""

_SHUTDOWN_SCRIPT = """#!/bin/bash
# Every host runs this as root when it shuts down. The shutdown waits for it.
cd "${BLANKVERSE_HOME:-/opt/blankverse}" && [[ -e startup.pid ]] || exit 0
startup=$(<startup.pid)
kill -TERM "$startup"
while [[ -e startup.pid ]] && kill -0 "$startup"; do sleep 0.2; done
"""


class TpuVm(SchedulerBackend):
    def describe(self, job: Job) -> Submission:
        target, launch, folder = cloud.require_target(job, "tpu-vm"), job.config.launch, job.folder
        if not target.is_tpu or launch.zone is None:
            raise UserError("--on tpu-vm needs a TPU in launch.target, and its launch.zone, such as us-east5-b.")
        if invalid := [name for name in launch.secrets if not name.isidentifier()]:
            raise UserError(f"launch.secrets has {invalid[0]}. For tpu-vm, name each secret as its variable: HF_TOKEN.")
        wheels, requirements = code.build_wheels(job.config), code.pin_requirements(job.config, is_tpu=True)
        name = f"code-{code.hash_contents(*wheels.values(), requirements)}"
        startup, shutdown = cloud.staging_folder(job) / "startup.sh", cloud.staging_folder(job) / "shutdown.sh"
        files: dict[Path, str | bytes] = {folder.path / name / file: wheel for file, wheel in wheels.items()}
        files[folder.path / name / "requirements.txt"] = requirements
        paths = {"logs": folder.logs, "code": folder.path / name, "outcome": folder.outcome}
        place = [f"--zone={launch.zone}", *([f"--project={launch.project}"] if launch.project else [])]
        files[shutdown] = _SHUTDOWN_SCRIPT
        files[startup] = _STARTUP_SCRIPT.format(
            **{key: shlex.quote(str(path)) for key, path in paths.items()},
            exports=job.exports(),
            name=name,
            python=code.python_version(),
            secrets="".join(f" && retry fetch_secret {secret}" for secret in launch.secrets),
            train=shlex.join(job.train_arguments()),
            should_restart=restarts.make_shell_function(
                ["venv/bin/python"], folder, launch.restarts, '"$(hostname)"', restarts.MAX_UNDECIDED
            ),
            delete=shlex.join([*_delete_command(folder.name, place), "--async"]),
        )
        scripts = f"--metadata-from-file=startup-script={startup},shutdown-script={shutdown}"
        return Submission(files, [[*_CREATE, folder.name, *place, *_resource_options(job, target), scripts]])

    def locate(self, job: Job) -> list[str]:
        project = job.config.launch.project or run_command("gcloud", "config", "get-value", "project").strip()
        return [f"--zone={job.config.launch.zone}", f"--project={project}"]

    def get_state(self, record: JobRecord, folder: JobFolder) -> JobState | None:
        found = run_for_json(*_QUEUE, "describe", record.id, *record.place, "--format=json", unless=_NOT_FOUND)
        if not found or (name := found["state"]["state"]) == "DELETING":
            return None
        if name.startswith("SUSPEND") and found["state"].get("stateInitiator") == "USER":
            return JobState("cancelled", f"queued resource {record.id} was deleted")
        return JobState(_STATES.get(name, "pending"), f"queued resource {record.id}: {name}")

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        run_command(*_delete_command(record.id, record.place), unless=_NOT_FOUND)

    clear = cancel


def _resource_options(job: Job, target: Target) -> list[str]:
    launch, name = job.config.launch, job.folder.name
    accelerator = f"{target.family.replace('v5e', 'v5litepod')}-{target.size}"
    options = [f"--accelerator-type={accelerator}", f"--runtime-version={target.chip.runtime}"]
    if target.slices == 1:
        options.append(f"--node-id={name}")
    else:
        options += [f"--node-count={target.slices}", f"--node-prefix={name}"]
    if launch.capacity != "on-demand":
        options.append(f"--{launch.capacity}")
    if launch.internal_ips:
        options.append("--internal-ips")
    named = {"network": launch.network, "subnetwork": launch.subnetwork, "service-account": launch.service_account}
    options += [f"--{flag}={value}" for flag, value in named.items() if value is not None]
    return [*options, "--autocheckpoint-enabled", "--scopes=https://www.googleapis.com/auth/cloud-platform"]


def _delete_command(name: str, place: list[str]) -> list[str]:
    return [*_QUEUE, "delete", name, *place, "--force", "--quiet"]
