"""What the two back ends for Google Cloud have in common. Their hosts see buckets, and nothing of this machine."""

import os
from pathlib import Path

from blankverse.configs.schema import Config
from blankverse.data_pipeline.cache import cache_folder
from blankverse.errors import UserError
from blankverse.launch.job import Job
from blankverse.launch.targets import Target
from blankverse.storage.files import is_remote

_SPOT_CHECKPOINT_MINUTES = 5
# For each kind of address, the variables and the file in which its client looks for credentials or an endpoint.
_CREDENTIALS = {
    "gs": (
        "GOOGLE_APPLICATION_CREDENTIALS STORAGE_EMULATOR_HOST",
        "~/.config/gcloud/application_default_credentials.json",
    ),
    "s3": ("AWS_ACCESS_KEY_ID AWS_PROFILE", "~/.aws/credentials"),
    "hf": ("HF_TOKEN", "~/.cache/huggingface/token"),
}


def has_credentials(address: str) -> bool:
    """Whether a path is local, or this machine has credentials for its service. No request is made."""
    if (known := _CREDENTIALS.get(address.partition("://")[0] if "://" in address else "")) is None:
        return True
    return any(map(os.environ.get, known[0].split())) or Path(known[1]).expanduser().exists()


def require_target(job: Job, backend: str) -> Target:
    config = job.config
    if job.target is None:
        raise UserError(f"--on {backend} needs the hardware. Set launch.target, as in v6e-256.")
    if not is_remote(job.folder.path):
        raise UserError(f"the hosts of {backend} cannot reach run.dir={config.run.dir}. Use a folder at gs://.")
    sets = [*config.data.training_sources().values(), *config.data.validation.values()]
    addresses = [*(name for one in sets for name in one.files or ()), config.run.branch_from]
    models = [config.data.tokenizer, config.model.init_from]
    local = [name for name in addresses if name and not name.startswith(("gs://", "s3://", "hf://"))]
    local += [name for name in models if name and Path(name).expanduser().exists()]
    if local:
        raise UserError(
            f"the hosts of {backend} cannot reach {local[0]}. Put data and runs in a bucket, and models on the hub; "
            "a store from `blankverse prepare --out gs://...` brings its tokenizer."
        )
    return job.target


def spot_settings(config: Config) -> list[str]:
    """Save often on spot capacity, since its notice of 15 to 30 seconds is too short to save a large model."""
    checkpoint = config.checkpoint
    # Where every checkpoint is kept, more of them would multiply the cost of storage.
    if config.launch.capacity != "spot" or "every_minutes" in checkpoint.model_fields_set or checkpoint.keep is None:
        return []
    return [f"checkpoint.every_minutes={_SPOT_CHECKPOINT_MINUTES}"]


def staging_folder(job: Job) -> Path:
    """For the files that a scheduler's command must find on this machine."""
    return cache_folder(job.config.run.cache_dir).resolve() / "jobs" / job.folder.name
