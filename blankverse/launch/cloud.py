"""Checks and settings shared by the Google Cloud backends, whose hosts can read buckets but not this machine's disk."""

import os
from pathlib import Path

from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder
from blankverse.errors import UserError
from blankverse.launch.job import Job
from blankverse.launch.targets import Target
from blankverse.storage.files import is_remote

_SPOT_CHECKPOINT_MINUTES = 5
# The environment variables and the file in which each client looks for credentials or an endpoint.
_CREDENTIALS = {
    "gs://": (
        ("GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST"),
        "~/.config/gcloud/application_default_credentials.json",
    ),
    "s3://": (("AWS_ACCESS_KEY_ID", "AWS_PROFILE"), "~/.aws/credentials"),
    **dict.fromkeys(("hf://", "dataset://"), (("HF_TOKEN",), "~/.cache/huggingface/token")),
}


def has_credentials(path: str) -> bool:
    """Return whether a path is local or this machine has credentials for its service, without making a request."""
    return all(
        any(map(os.environ.get, variables)) or Path(file).expanduser().exists()
        for scheme, (variables, file) in _CREDENTIALS.items()
        if path.startswith(scheme)
    )


def list_inputs(config: Config) -> list[str]:
    """Return the paths of the data and the downstream tasks, and of any run that this one branches from."""
    paths = [path for files, _ in config.data.all_sets().values() for path in files.files or ()]
    for task in config.downstream.tasks.values():
        paths += [*(task.files or ()), *getattr(task, "dev", ())]
    return [*paths, config.run.branch_from] if config.run.branch_from else paths


def require_target(job: Job, backend: str) -> Target:
    """Return the job's target, after checking that cloud hosts can reach every path in its config."""
    config = job.config
    if job.target is None:
        raise UserError(f"--on {backend} needs the hardware. Set launch.target, as in v6e-256.")
    if not is_remote(job.folder.path):
        raise UserError(f"the hosts of {backend} cannot reach run.dir={config.run.dir}. Use a folder at gs://.")
    models = [config.data.tokenizer, config.model.init_from]
    local = [path for path in list_inputs(config) if not path.startswith(("gs://", "s3://", "hf://", "dataset://"))]
    local += [name for name in models if name and Path(name).expanduser().exists()]
    if local:
        raise UserError(
            f"the hosts of {backend} cannot reach {local[0]}. Put data and runs in a bucket, and models on the Hub. "
            "A store from `blankverse prepare --out gs://...` includes its tokenizer."
        )
    return job.target


def spot_settings(config: Config) -> list[str]:
    """Return overrides that save often on spot capacity, whose 15 to 30 second notice is too short for a large save."""
    checkpoint = config.checkpoint
    # If every checkpoint is kept, saving more often would multiply the storage cost.
    if config.launch.capacity != "spot" or "every_minutes" in checkpoint.model_fields_set or checkpoint.keep is None:
        return []
    return [f"checkpoint.every_minutes={_SPOT_CHECKPOINT_MINUTES}"]


def staging_folder(job: Job) -> Path:
    """Return the local folder for files that the scheduler's command reads on this machine."""
    return cache_folder(job.config.run.cache_dir).resolve() / "jobs" / job.folder.name
