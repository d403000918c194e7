"""Running the `downstream` evaluations during training, on the run's mesh, so that no failure of theirs ends the run.

A host that failed alone would leave the others in a collective. So a task first reads its files, and the hosts agree
that all have read the same. What follows is then the same computation on every host.
"""

import logging
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from blankverse import plugins
from blankverse.checkpoint.pretrained import LiveWeights, PretrainedModel
from blankverse.display import escape_control_characters, suppress_logging
from blankverse.distributed.hosts import Hosts
from blankverse.errors import RunError, UserError, first_line
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.event_log import EventLog
from blankverse.trainer.inputs import Inputs, PhaseInputs
from blankverse.trainer.metrics import Metrics
from blankverse.trainer.state import TrainState

logger = logging.getLogger(__name__)

SAMPLES = "downstream.prompts"


class PreparedTask(NamedTuple):
    """An evaluation whose files have been read.

    Attributes:
        fingerprint: A hash of what was read.
        run: Evaluates the model's current weights. It returns metrics or, for `SAMPLES`, each prompt's text.
    """

    fingerprint: str
    run: Callable[[], dict[str, Any]]


class Downstream:
    """Keeps each task, with its compiled functions, for as long as a phase lasts. Every host makes the same calls."""

    def __init__(self, inputs: Inputs, hosts: Hosts, events: EventLog) -> None:
        self._inputs, self._hosts, self._events = inputs, hosts, events
        config = inputs.phases[0].phase.config.downstream
        self._sections = [*config.tasks, *([SAMPLES] if config.prompts else [])]
        self._phase: PhaseInputs | None = None
        self._prepared: dict[str, PreparedTask] = {}

    def check(self, phase: PhaseInputs, steps: StepFunctions) -> None:
        """Refuse a task whose files cannot be read, or that does not suit the model, before a new run's first step."""
        for section in self._sections:
            self._hosts.set_activity(f"reading {section}")
            try:
                self._prepare(section, self._describe_model(phase, steps))
            except UserError as error:
                raise UserError(f"{section}: {error}") from None

    def evaluate(self, step: int, steps: StepFunctions, state: TrainState) -> Metrics:
        if (phase := self._inputs.at(step)) is not self._phase:
            self._phase, self._model, self._prepared = phase, self._describe_model(phase, steps), {}
        live, metrics = self._model.live, Metrics()
        assert live is not None
        live.variables = state.variables
        for section in self._sections:
            self._hosts.set_activity(f"evaluating {section}")  # With no step, as it may have to compile.
            try:
                if section not in self._prepared:
                    self._prepared[section] = self._prepare(section, self._model)
                with suppress_logging():
                    results = self._prepared[section].run()
            except Exception as error:  # A file, a library or a device's memory may fail in any way.
                cause = str(error) if isinstance(error, UserError | RunError) else first_line(error)
                logger.warning("%s failed at step %d, and training continues: %s", section, step, cause)
                self._events.record("evaluation_failure", step, task=section, message=cause)
            else:
                metrics |= self._report(section, step, results)
        live.variables = {}
        return metrics

    def _describe_model(self, phase: PhaseInputs, steps: StepFunctions) -> PretrainedModel:
        config, tokenizer = phase.objective.config, self._inputs.tokenizer
        live = LiveWeights(steps.mesh, steps.attention, steps.grouped_matmul)
        return PretrainedModel(
            "the model",
            config.model_copy(update={"model": config.sized_model()}),
            tokenizer,
            config.model.vocab_size(len(tokenizer)),
            live.open_weights,
            step=phase.phase.last_step,
            store_fim=phase.loader.mixture.origin.store_fim,
            live=live,
        )

    def _prepare(self, section: str, model: PretrainedModel) -> PreparedTask:
        task, error = None, None
        try:
            with suppress_logging():
                task = pkgutil.resolve_name(plugins.DOWNSTREAM_TASKS)(section, model)
        except Exception as caught:
            error = caught
        fingerprints = self._hosts.gather_and_broadcast(task and task.fingerprint, lambda found: found)
        if error is not None:
            raise error
        if other := next((index for index, own in enumerate(fingerprints) if own != fingerprints[0]), None):
            raise UserError(
                f"hosts 0 and {other} do not read the same files. Put them on a shared disk or in a bucket."
            )
        assert task is not None
        return task

    def _report(self, section: str, step: int, results: dict[str, Any]) -> Metrics:
        if section == SAMPLES:
            self._events.record("samples", step, samples=results)
            for prompt, text in results.items():
                logger.info(escape_control_characters(f"step {step}  {prompt!r} -> {text!r}"))
            return {}
        name = section.rpartition(".")[2]
        logger.info("step %d  %s: %s", step, name, ", ".join(f"{key} {value:.4f}" for key, value in results.items()))
        return {f"downstream_{key}/{name}": float(value) for key, value in results.items()}
