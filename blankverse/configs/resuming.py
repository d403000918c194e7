"""Which settings may differ when a run goes on from a checkpoint."""

import json

from blankverse.configs.loading import flatten
from blankverse.configs.schema import Config
from blankverse.errors import UserError

# These change where, how fast or how visibly a run computes, and its result only by rounding.
_FREE = (
    "run.dir",
    "run.cache_dir",
    "mesh.",
    "checkpoint.",
    "log.",
    "eval.",
    "train.microbatches",
    "model.attention",
    "model.scan",
    "model.remat",
    "model.loss_chunk",
    # Files may move. Their tokens may not change, which fingerprints check.
    "data.files",
    "data.text_field",
    "data.encoding",
    "data.tokenizer",
)


def _is_free(key: str) -> bool:
    return key in _FREE or key[: key.index(".") + 1] in _FREE


def check_resumable(saved: Config, given: Config) -> None:
    """Refuse a config that would turn the saved run into a different one."""
    before, now = (flatten(config.model_dump(mode="json")) for config in (saved, given))
    changed = [key for key in before | now if before.get(key) != now.get(key) and not _is_free(key)]
    if given.train.steps > saved.train.steps:
        changed.remove("train.steps")
    if changed:
        lines = [f"  {key}: {json.dumps(before.get(key))} -> {json.dumps(now.get(key))}" for key in changed]
        raise UserError(
            f"{given.run.dir} holds a run with other settings:\n" + "\n".join(lines) + "\n"
            "Restore them to resume it, or choose another run.dir to start a new run."
        )
