"""The `tpu-vm` back end: a queued resource whose hosts install the code, train, and then give the slice back."""

import shlex
from pathlib import Path

from blankverse.errors import UserError
from blankverse.launch import cloud, code
from blankverse.launch.job import Backend, Job, JobFolder, JobRecord, State, Submission, call, call_for_json

_QUEUE = ("gcloud", "compute", "tpus", "queued-resources")
_NOT_FOUND = "NOT_FOUND"
_STATES = {"ACTIVE": "running", "FAILED": "failed", "SUSPENDING": "preempted", "SUSPENDED": "preempted"}

_SCRIPT = """#!/bin/bash
# Every host runs this as root, each time that it boots.
mkdir -p "${{BLANKVERSE_HOME:=/opt/blankverse}}" && cd "$BLANKVERSE_HOME" || exit 1
export HOME=$PWD
exec >>host.log 2>&1
ulimit -n 100000 # The coordinator has a socket for each host.
{exports}
upload_log() {{ gcloud storage cp host.log {logs}/"$(hostname)".log >/dev/null 2>&1; }}
while sleep 60; do upload_log; done &
uploader=$!

install() {{
    gcloud storage cp --recursive {code} . &&
        python3 -m pip install --quiet --upgrade --target installer uv &&
        installer/bin/uv venv --quiet --allow-existing --python {python} venv &&
        installer/bin/uv pip install --quiet --python venv --requirement {name}/requirements.txt {name}/*.whl{secrets}
}}

# The machine is shutting down: let the trainer save, and keep the slice.
trap 'kill -TERM $trainer; wait $trainer; upload_log; kill $uploader; exit' TERM
if install || {{ sleep 30; install; }}; then
    while true; do
        venv/bin/python {train} &
        trainer=$!
        wait $trainer
        venv/bin/python {decide} $? {restarts} "$(hostname)" || break
    done
else
    echo '{{"state": "failed", "detail": "a host could not install the job; see the logs", "status": 1}}' >outcome.json
    gcloud storage cp outcome.json {outcome}
fi
upload_log
sleep 60 # For the other hosts' logs.
until {delete}; do sleep 60; done
kill $uploader
"""


class TpuVm(Backend):
    def describe(self, job: Job) -> Submission:
        target, launch, folder = cloud.checked_target(job, "tpu-vm"), job.config.launch, job.folder
        if not target.is_tpu or launch.zone is None:
            raise UserError("--on tpu-vm needs a TPU in launch.target, and its launch.zone, such as us-east5-b.")
        if odd := [name for name in launch.secrets if not name.isidentifier()]:
            raise UserError(f"launch.secrets has {odd[0]}. For tpu-vm, name each secret as its variable: HF_TOKEN.")
        shipped = code.wheels(job.config) | {"requirements.txt": code.requirements(job.config, True).encode()}
        name, script = f"code-{code.digest_of(shipped)}", cloud.staging(job) / "startup.sh"
        files: dict[Path, str | bytes] = {
            folder.path / name / file: content if file.endswith(".whl") else content.decode()
            for file, content in shipped.items()
        }
        paths = {"logs": folder.logs, "code": folder.path / name, "outcome": folder.outcome}
        files[script] = _SCRIPT.format(
            **{key: shlex.quote(str(path)) for key, path in paths.items()},
            exports=job.exports(),
            name=name,
            python=code.python_version(),
            secrets="".join(
                f" &&\n        {secret}=$(gcloud secrets versions access latest --secret={secret}) && export {secret}"
                for secret in launch.secrets
            ),
            train=shlex.join(job.train_arguments()),
            decide=shlex.join(["-m", "blankverse.launch.restarts", str(folder.run)]),
            restarts=launch.restarts,
            delete=shlex.join([*_deletion(folder.name, _place(job)), "--async"]),
        )
        options = [f"--accelerator-type={target.accelerator_type}", f"--runtime-version={target.chip.runtime}"]
        if target.slices == 1:
            options.append(f"--node-id={folder.name}")
        else:
            options += [f"--node-count={target.slices}", f"--node-prefix={folder.name}"]
        options += [f"--{launch.capacity}"] * (launch.capacity != "on-demand")
        options += [f"--service-account={launch.service_account}"] * (launch.service_account is not None)
        options += ["--scopes=https://www.googleapis.com/auth/cloud-platform"]
        options += [f"--metadata-from-file=startup-script={script}"]
        return Submission(files, [[*_QUEUE, "create", folder.name, *_place(job), *options]])

    def place(self, job: Job) -> list[str]:
        project = job.config.launch.project or str(call("gcloud", "config", "get-value", "project")).strip()
        return [f"--zone={job.config.launch.zone}", f"--project={project}"]

    def clear(self, record: JobRecord, folder: JobFolder) -> None:
        self.cancel(record, folder)

    def state(self, record: JobRecord, folder: JobFolder) -> State | None:
        found = call_for_json(*_QUEUE, "describe", record.id, *record.place, "--format=json", unless=_NOT_FOUND)
        name = found["state"]["state"] if found else "DELETING"
        if name == "DELETING":
            return None
        if name.startswith("SUSPEND") and found and found["state"].get("stateInitiator") == "USER":
            return State("cancelled", f"queued resource {record.id} was deleted")
        return State(_STATES.get(name, "pending"), f"queued resource {record.id}: {name}")

    def cancel(self, record: JobRecord, folder: JobFolder) -> None:
        call(*_deletion(record.id, record.place), unless=_NOT_FOUND)


def _place(job: Job) -> list[str]:
    launch = job.config.launch
    return [f"--zone={launch.zone}", *[f"--project={launch.project}"] * (launch.project is not None)]


def _deletion(name: str, place: list[str]) -> list[str]:
    return [*_QUEUE, "delete", name, *place, "--force", "--quiet"]
