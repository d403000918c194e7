"""Annotations that say when a setting has an effect, so that a setting with no effect can be refused."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, Literal, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from blankverse.configs.settings import Settings
from blankverse.errors import UserError

Mark = TypeVar("Mark")
Use = Literal["training", "scoring", "plan", "local", "slurm", "gke", "tpu-vm"]


@dataclass(frozen=True)
class Needs:
    """Marks a setting or a section that has an effect only if `holds` is true of the whole config."""

    key: str
    """The setting on which the condition mainly depends, which the error message names."""
    holds: Callable[[Any], bool]


def only(key: str, *values: object) -> Needs:
    return Needs(key, lambda config: attrgetter(key)(config) in values)


def unless(key: str, *values: object) -> Needs:
    return Needs(key, lambda config: attrgetter(key)(config) not in values)


@dataclass(frozen=True)
class UsedBy:
    """Marks a setting or a section that only some commands or schedulers read."""

    uses: tuple[Use, ...]


def used_by(*uses: Use) -> UsedBy:
    return UsedBy(uses)


TRAINING = used_by("training")


@dataclass(frozen=True)
class Remembered:
    """Marks a setting that a resumed run or a branch takes from the stored run, unless the user gives it again."""


def walk_fields(config: BaseModel, key: str, objective: Settings | None = None) -> Iterator[FieldInfo]:
    """Yield the field of each group that contains a dotted key, and then the key's own field."""
    node: Any = config
    for name in key.split("."):
        if isinstance(node, BaseModel) and name in type(node).model_fields:
            yield type(node).model_fields[name]
            node = objective if node is config and name == "objective" else getattr(node, name)
        else:
            node = _get_child(node, name)


def find_marks(kind: type[Mark], config: BaseModel, key: str, objective: Settings | None = None) -> list[Mark]:
    return [mark for field in walk_fields(config, key, objective) for mark in field.metadata if isinstance(mark, kind)]


def find_disabling_key(config: BaseModel, key: str, objective: Settings | None = None) -> str | None:
    """Return the key that leaves `key` without effect, if any. `objective` is the validated `objective` section."""
    if objective is not None and is_ignored(key, objective):
        return "objective.name"
    section, _, name = key.partition(".")
    if section == "model" and not attrgetter("model")(config).uses(name):
        return "model.stack"
    marks = [*find_marks(Needs, config, key, objective), *(objective.conditions.get(key, ()) if objective else ())]
    return next((needs.key for needs in marks if not needs.holds(config)), None)


def is_ignored(key: str, objective: Settings) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in objective.ignores)


def is_default(config: BaseModel, key: str, objective: Settings | None = None) -> bool:
    node: Any = config
    for name in key.split("."):
        node = objective if node is config and name == "objective" else _get_child(node, name)
    # Null also removes an entry from a group whose entries the user names.
    return node is None or any(node == field.default for field in list(walk_fields(config, key, objective))[-1:])


def _get_child(node: Any, name: str) -> Any:
    if isinstance(node, dict):
        return node.get(name, node.get(int(name)) if name.isdecimal() else None)
    return getattr(node, name, None)


def refuse_ineffective(config: BaseModel, keys: Iterable[str], objective: Settings | None = None) -> None:
    """Raise `UserError` if one of `keys` has no effect. A key at its default value asks for nothing, and is allowed."""
    for key in keys:
        if (cause := find_disabling_key(config, key, objective)) and not is_default(config, key, objective):
            raise no_effect_error(config, key, cause)


def no_effect_error(config: BaseModel, key: str, cause: str) -> UserError:
    value = attrgetter(cause)(config)
    text = value if isinstance(value, str) else json.dumps(value, default=BaseModel.model_dump)
    return UserError(f"{key} has no effect with {cause}={text}. Leave it out, or change {cause}.")


def refuse_unread(config: BaseModel, keys: Iterable[str], command: str, *uses: Use) -> None:
    """Raise `UserError` if one of `keys` is for another command. Pass only overrides, as a file may serve several."""
    for key in keys:
        if any(set(mark.uses).isdisjoint(uses) for mark in find_marks(UsedBy, config, key)):
            raise UserError(f"{key} has no effect on {command}. Leave it out.")
