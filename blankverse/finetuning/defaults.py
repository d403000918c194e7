"""The settings that `finetune` starts from, before it has seen the model or the examples."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

TaskName = Literal["classify", "regress", "tag", "qa", "text2text"]
Files = str | Path | Sequence[str | Path]

_HELD_OUT = 0.1
_DEFAULTS = {
    "model.dropout": 0.1,
    "optimizer.schedule": "linear",
    "optimizer.warmup": 0.1,
    "optimizer.final_ratio": 0,
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.999,
    "optimizer.epsilon": 1e-6,
    "checkpoint.keep": 1,
    "data.seq_len": 4,  # Any model has that many positions.
    "train.batch_size": math.lcm(2**12, *range(1, 65)),  # And any likely number of micro-batches divides this.
}


def make_base_overrides(model: str | Path, task: str, train: Files, dev: Files | None, out: str | Path) -> list[str]:
    """As overrides."""
    settings: dict[str, object] = {
        "model.init_from": model,
        "objective.name": task,
        "run.dir": out,
        "data.files": _listed(train),
    }
    settings |= {"data.holdout": 0, "data.validation.dev.files": _listed(dev)} if dev else {"data.holdout": _HELD_OUT}
    return [f"{key}={value}" for key, value in (_DEFAULTS | settings).items()]


def to_file_list(files: Files) -> list[str]:
    return [str(name) for name in ([files] if isinstance(files, str | Path) else files)]


def _listed(files: Files) -> str:
    return json.dumps(to_file_list(files), ensure_ascii=False)
