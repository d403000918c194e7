"""Validation during training."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import jax

from blankverse.configs.data import UNNAMED
from blankverse.configs.schema import Config
from blankverse.data_pipeline.row_loader import OTHER_SOURCES, RowLoader
from blankverse.errors import UserError, suggest
from blankverse.models.parameters import Params
from blankverse.parallel.mesh import HostRows
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.metrics import Metrics, compute_metrics, metric_key
from blankverse.trainer.state import TrainState
from blankverse.trainer.step import LossSums


def validate(
    steps: StepFunctions,
    loader: RowLoader,
    variables: Params,
    weights: Mapping[str, float],
    max_rows: int,
    on_progress: Callable[[], None] = lambda: None,
) -> Metrics:
    """Compute the `validation_*` metrics of each held-out set, from up to `max_rows` rows of it.

    The metrics with no set's name cover the sources' held-out rows together or, if they have none, the other sets.
    """
    rows, sums = HostRows(steps.mesh, loader.batch_size), defaultdict[str, list[LossSums]](list)
    for name, batches in loader.validation(max_rows, rows.indices).items():
        with loader.prefetch(batches, lambda batch: rows.place(batch.arrays)) as placed:
            for batch in placed:
                sums[name].append(steps.evaluate(variables, batch))
                sums[name][-2:-1] = jax.device_get(sums[name][-2:-1])  # The previous one, so the devices stay busy.
                on_progress()
    sources = [name for name in sums if name in loader.train_rows or name == OTHER_SOURCES]
    groups = ({UNNAMED: sources or list(sums)} if sums else {}) | {name: [name] for name in sums}

    @functools.cache
    def group_metrics(*names: str) -> Metrics:
        batches = [batch for name in names for batch in sums[name]]
        outputs = {name: jax.device_get([batch.outputs for batch in sums[name]]) for name in names}
        return compute_metrics(batches, weights) | (loader.scores(outputs) if batches[0].outputs else {})

    return {
        metric_key(f"validation_{key}", group): value
        for group, names in groups.items()
        for key, value in group_metrics(*names).items()
    }


def validate_ema(
    steps: StepFunctions,
    loader: RowLoader,
    state: TrainState,
    weights: Mapping[str, float],
    max_rows: int,
    on_progress: Callable[[], None] = lambda: None,
) -> Metrics:
    """Compute the same metrics for the moving average of the weights, as `validation_ema_*`."""
    metrics = validate(steps, loader, state.ema_variables, weights, max_rows, on_progress)
    return {key.replace("validation_", "validation_ema_", 1): value for key, value in metrics.items()}


def check_best_is_measured(config: Config, steps: StepFunctions, loader: RowLoader, state: TrainState) -> None:
    """Refuse a `checkpoint.best` that names no validation metric. Their names are known only by running one."""
    name = config.checkpoint.best
    if name is None or name == "validation_loss":
        return
    weights = steps.loss_weights(1, config.train.steps)
    known = validate(steps, loader, state.variables, weights, max_rows=1)
    if state.ema:
        known |= validate_ema(steps, loader, state, weights, max_rows=1)
    if name not in known:
        raise UserError(f"checkpoint.best={name} is not a metric of this run. {suggest(name, known)}")
