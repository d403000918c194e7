"""The functions of the Python API. Each imports JAX only once it has work for it."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from blankverse.configs.loading import read_config
from blankverse.configs.schema import Config
from blankverse.objectives.registry import Objective

if TYPE_CHECKING:
    from blankverse.trainer.start import TrainResult
    from blankverse.trainer.trained import ExportResult, TrainedModel


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a recipe or a YAML file, apply `KEY=VALUE` overrides, and check the result."""
    return Objective.of(read_config(source, overrides)).config


def train(config: Config) -> "TrainResult":
    """Train in `config.run.dir`, going on from its latest checkpoint if it has one."""
    objective = Objective.of(config)
    from blankverse.trainer import start

    return start.train(objective)


def load(run: str | Path, *, step: int | None = None) -> "TrainedModel":
    """The model at a kept step of a run; by default the latest."""
    from blankverse.trainer.trained import TrainedModel

    return TrainedModel.load(run, step)


def export(
    run: str | Path,
    out: str | Path,
    *,
    step: int | None = None,
    verify: bool = False,
    overwrite: bool = False,
) -> "ExportResult":
    """Write a folder that transformers loads. `verify` compares its logits and token ids with the run's."""
    from blankverse.huggingface.verify import require_transformers
    from blankverse.trainer.trained import check_destination, export_model

    out = Path(out).expanduser()
    check_destination(out, overwrite=overwrite)
    if verify:
        require_transformers()
    return export_model(load(run, step=step), out, verify=verify)
