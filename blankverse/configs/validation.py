"""Validation against a schema, with error messages that name the key."""

import re
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from blankverse.configs.settings import Settings
from blankverse.errors import UserError, suggest

Tree = dict[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], values: Tree, section: tuple[str, ...] = ()) -> Schema:
    """Validate `values`, which are under `section` in the config. Raise `UserError` for the first mistake."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A mistyped key is the likeliest cause of whatever else is wrong.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise UserError(_explain(first, schema, section)) from None


def validate_flags(schema: type[Schema], **flags: object) -> Schema:
    """Validate as `validate` does, but name a setting in an error as a command-line flag."""
    try:
        return validate(schema, flags)
    except UserError as error:
        raise UserError(re.sub(r"^(\w+)(\.\d+)?=", lambda key: f"--{key[1].replace('_', '-')} ", str(error))) from None


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Return nested settings as one dictionary with dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Tree) -> Tree:
    """Invert `flatten`."""
    tree: Tree = {}
    for dotted_key, value in flat.items():
        *groups, key = dotted_key.split(".")
        node = tree
        for name in groups:
            if not isinstance(node := node.setdefault(name, {}), dict):
                raise UserError(f"{dotted_key} is set, and so is {name} as a single value. Keep one.")
        node[key] = value
    return tree


def merge(base: Tree, changes: Tree) -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        both_groups = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_groups else value
    return merged


def _explain(detail: ErrorDetails, schema: type[BaseModel], section: tuple[str, ...]) -> str:
    key = ".".join([*section, *map(str, detail["loc"])]).removesuffix(".[key]")
    value = detail["input"]
    if detail["type"] == "extra_forbidden":
        if isinstance(value, dict) and value:
            key = next(iter(flatten(value, f"{key}.")))
        known = _list_keys(schema, "".join(f"{name}." for name in section), key)
        return f"unknown setting {key}. {_suggest_key(key, known)}"
    if detail["type"] in ("model_type", "dict_type"):
        return f"{key} is a group of settings, not a value. Set one of them, as in {key}.NAME=VALUE."
    if detail["type"] == "tuple_type":
        return f"{key}={value} is not a list. Put it in brackets: '{key}=[{value}]'."
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if not reason.endswith((".", "?")):
        reason += "."
    # A check of several settings has a whole group as its input, and names the keys itself.
    if detail["type"] == "value_error" and isinstance(value, dict):
        return reason
    return f"{key} is not set." if detail["type"] == "missing" else f"{key}={value}: {reason}"


def _suggest_key(key: str, known: list[str]) -> str:
    group, dot, name = key.rpartition(".")
    in_other_groups = [other for other in known if other.endswith(f".{name}")]
    if in_other_groups:
        return f"Did you mean {' or '.join(in_other_groups)}?"
    siblings = [other.removeprefix(group + dot) for other in known if dot and other.startswith(group + dot)]
    # Compare without the group's name, which would make every sibling look similar.
    return suggest(name, siblings, prefix=group + dot) if siblings else suggest(key, known)


def _list_keys(schema: type[BaseModel], prefix: str, wanted: str) -> list[str]:
    """List a schema's dotted keys. In a group of user-named entries, list only the entry that contains `wanted`."""
    keys = []
    fields = schema.all_fields() if issubclass(schema, Settings) else schema.model_fields
    for name, field in fields.items():
        group = f"{prefix}{name}."
        if isinstance(field.default, BaseModel):
            keys += _list_keys(type(field.default), group, wanted)
        elif (
            field.default == {}
            and isinstance(get_args(field.annotation)[-1], type(BaseModel))
            and wanted.startswith(group)
        ):
            entry = wanted.removeprefix(group).partition(".")[0]
            keys += _list_keys(get_args(field.annotation)[-1], f"{group}{entry}.", wanted)
        else:
            keys.append(f"{prefix}{name}")
    return keys
