"""The default settings of `finetune`, before it has seen the model or the examples."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

TaskName = Literal["classify", "regress", "tag", "qa", "text2text"]
Files = str | Path | Sequence[str | Path]

_HOLDOUT = 0.1
_DEFAULTS = {
    "model.dropout": 0.1,
    "optimizer.schedule": "linear",
    "optimizer.warmup": 0.1,
    "optimizer.final_ratio": 0,
    "optimizer.weight_decay": 0.01,
    "optimizer.beta2": 0.999,
    "optimizer.epsilon": 1e-6,
    "checkpoint.keep": 1,
    # Placeholders that pass validation for any model and any likely number of microbatches. Planning replaces them.
    "data.seq_len": 4,
    "train.batch_size": math.lcm(2**12, *range(1, 65)),
}


def make_base_overrides(model: str | Path, task: str, train: Files, dev: Files | None, out: str | Path) -> list[str]:
    """Return the defaults and the command's arguments as `KEY=VALUE` overrides."""
    settings: dict[str, object] = {
        "model.init_from": model,
        "objective.name": task,
        "run.dir": out,
        "data.files": _to_json(train),
    }
    settings |= {"data.holdout": 0, "data.validation.dev.files": _to_json(dev)} if dev else {"data.holdout": _HOLDOUT}
    return [f"{key}={value}" for key, value in (_DEFAULTS | settings).items()]


def to_file_list(files: Files) -> list[str]:
    return [str(name) for name in ([files] if isinstance(files, str | Path) else files)]


def _to_json(files: Files) -> str:
    return json.dumps(to_file_list(files), ensure_ascii=False)
