"""Where the logged figures go besides `metrics.jsonl`: TensorBoard, and Weights & Biases."""

import hashlib
import importlib.util
import sys
from typing import Protocol

from blankverse.configs.schema import Config, LogConfig
from blankverse.errors import RunError, UserError, first_cause
from blankverse.files import absolute
from blankverse.trainer.run_folder import RunFolder


class Dashboard(Protocol):
    def write(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def check_dashboards(config: LogConfig) -> None:
    if config.wandb is not None and "wandb" not in sys.modules and importlib.util.find_spec("wandb") is None:
        raise UserError("log.wandb needs the wandb package. Install it with `pip install wandb`.")


def open_dashboards(config: Config, folder: RunFolder, step: int) -> list[Dashboard]:
    """For a run that goes on after `step`."""
    dashboards: list[Dashboard] = [_TensorBoard(folder, step)] if config.log.tensorboard else []
    return dashboards + ([_WeightsAndBiases(config, folder, config.log.wandb)] if config.log.wandb else [])


class _TensorBoard:
    def __init__(self, folder: RunFolder, step: int) -> None:
        # tensorboardX imports PyTorch if it can, for one type hint, which costs 200 MB and a second or two.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        try:
            import tensorboardX
        finally:
            if sys.modules["torch"] is None:
                del sys.modules["torch"]
        self._writer = tensorboardX.SummaryWriter(
            str(folder.tensorboard), purge_step=step + 1, flush_secs=10, filename_suffix=f".{step}"
        )

    def write(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, config: Config, folder: RunFolder, project: str) -> None:
        import wandb

        entity, _, project = project.rpartition("/")
        # Named by the folder, so that a restarted job goes on with the same charts.
        identity = hashlib.sha256(str(absolute(folder.path)).encode()).hexdigest()[:16]
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project,
                name=folder.path.name,
                id=identity,
                resume="allow",
                config=config.model_dump(mode="json", exclude={"launch", "cluster"}),
                allow_val_change=True,
            )
        except wandb.Error as error:
            raise RunError(f"log.wandb: {first_cause(error)}. Check `wandb login`, or leave it out.") from None
        # Its own step can only rise, and a resumed run repeats some of ours.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self) -> None:
        self._run.finish()
