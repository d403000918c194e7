"""Refusing, before the first step, a phase that could not continue from the state of the one before it."""

from blankverse.configs.timeline import naming_errors
from blankverse.configs.validation import flatten
from blankverse.errors import UserError
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import top_module
from blankverse.objectives.protocols import get_addends
from blankverse.objectives.registry import Objective
from blankverse.trainer.state import carry_over


def check_parameters_carry_over(objective: Objective, tokens: int, parent: Objective | None = None) -> None:
    """Raise `UserError` unless every phase has the parameters of the one before it, or of `parent` in a branch.

    A phase that changes the objective needs only those of the backbone.
    """
    previous = parent
    for phase, own in zip(objective.timeline.phases, objective.phases, strict=True):
        if previous is not None and _network(previous) != _network(own):
            with naming_errors("run.branch_from" if previous is parent else phase.name):
                is_same_objective = previous.config.objective.name == own.config.objective.name
                (_compare_parameters if is_same_objective else _compare_backbones)(previous, own, tokens)
        previous = own


def _network(objective: Objective) -> dict[str, object]:
    config = objective.config
    return flatten({"model": config.sized_model().model_dump(), "objective": config.objective.model_dump()})


def _compare_parameters(before: Objective, after: Objective, tokens: int) -> None:
    old, new = (
        {name: spec.shape for name, spec in AbstractModel(one.device_half(tokens)).param_specs.items()}
        for one in (before, after)
    )
    if name := next((name for name in old | new if old.get(name) != new.get(name)), None):
        settings = _network(before)
        keys = [key for key, value in _network(after).items() if settings.get(key) != value]
        if name.endswith("embeddings.positions"):
            keys = [f"data.seq_len={after.config.data.seq_len}, or model.max_positions,"]
        elif own := [key for key in keys if key.startswith("objective.")]:
            keys = own
        raise UserError(
            f"{' or '.join(keys)} would change the shape of the parameter {name} from {old.get(name)} to "
            f"{new.get(name)}. Leave it as it is, or start another run with model.init_from."
        )


def _compare_backbones(before: Objective, after: Objective, tokens: int) -> None:
    models = [one.device_half(tokens) for one in (before, after)]
    old, new = (AbstractModel(model).param_specs for model in models)
    lost = [name for one, other in ((old, new), (new, old)) for name in one.keys() - carry_over(other, one).keys()]
    # Such a parameter holds only a part of its value, or is computed when a run starts.
    special = [*get_addends(models[0]), *(name for name in lost if name in new and new[name].from_tokenizer)]
    if name := min([*special, *(name for name in lost if top_module(name) == "backbone")], default=None):
        raise UserError(
            f"objective.name={after.config.objective.name} cannot take over the parameter {name} from "
            f"{before.config.objective.name}. Start another run with model.init_from."
        )
