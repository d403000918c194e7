"""From a recipe or a YAML file, and KEY=VALUE overrides, to a checked config."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from blankverse.configs.checking import Tree, flatten, validate
from blankverse.configs.model import RUN_KEYS
from blankverse.configs.schema import Config
from blankverse.errors import UserError, suggest
from blankverse.files import absolute, read_file, to_path

_RECIPES = Path(__file__).with_name("recipes")


def recipes() -> dict[str, str]:
    """The name of each shipped recipe, and its description: the comment on its first line."""
    paths = sorted(_RECIPES.glob("*.yaml"))
    return {path.stem: path.read_text("utf-8").splitlines()[0].removeprefix("# ") for path in paths}


def read_config(
    source: str | Path | None, overrides: Iterable[str], architecture_of: Callable[[str, str], Tree]
) -> Config:
    """Everything is checked but the objective's own settings, whose schema this package cannot see.

    `architecture_of(model.init_from, run.dir)` gives the model's settings where the config is silent.
    """
    path = None if source is None else _locate(str(source), Path())
    tree = {} if path is None else _merge({"run": {"dir": f"runs/{path.stem}"}}, _read_with_parents(path, ()))
    if path is not None and path.name == "config.yaml" and (path.parent / "run.json").exists():
        tree = _merge(tree, {"run": {"dir": str(path.parent)}})  # A run may have been moved or copied since it began.
    tree = _extend(tree, _parse_overrides(overrides))
    init_from, run_dir = (flatten(tree).get(key) for key in ("model.init_from", "run.dir"))
    if init_from and isinstance(init_from, str):
        _refuse_unknown_keys(tree)  # Before a download.
        tree = _merge({"model": architecture_of(init_from, str(run_dir))}, tree)
    return validate(Config, tree)


def own_keys(source: str | Path, overrides: Iterable[str]) -> list[str]:
    """Those that the user has set: in overrides, or in a file of their own that extends another."""
    path, given = _locate(str(source), Path()), _parse_overrides(overrides)
    # A branch that is asked for on the command line inherits the file, which its parent still needs whole.
    tree = {} if path.parent == _RECIPES or "run.branch_from" in flatten(given) else read_yaml(path)
    return list(flatten(_merge(tree if "extends" in tree else {}, given)))


def as_overrides(settings: Tree, section: str = "") -> list[str]:
    flat = flatten(settings, section)
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flat.items()]


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    return validate(Config, _extend(config.model_dump(mode="json"), _parse_overrides(overrides)))


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _refuse_unknown_keys(tree: Tree) -> None:
    try:
        Config.model_validate(tree)
    except ValidationError as error:
        if any(detail["type"] == "extra_forbidden" for detail in error.errors()):
            validate(Config, tree)


def _locate(source: str, folder: Path) -> Path:
    if source.startswith("gs://"):
        return to_path(source)
    path = folder / Path(source).expanduser()
    if not path.is_file() and any(recipe.name == f"{source}.yaml" for recipe in _RECIPES.iterdir()):
        return _RECIPES / f"{source}.yaml"
    if path.is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml") or "/" in source:
        raise UserError(f"there is no config file {path}. `blankverse recipes` lists the built-in ones.")
    raise UserError(f"{source} is neither a recipe nor a file. {suggest(source, recipes())}")


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> Tree:
    if absolute(path) in children:
        raise UserError(f"{path} extends itself. Remove one `extends:` from the circle.")
    tree = read_yaml(path)
    parent = tree.pop("extends", None)
    if parent is None:
        return tree
    return _extend(_read_with_parents(_locate(str(parent), path.parent), (*children, absolute(path))), tree)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, so that a folder named 010 is not the number 8.

    Also refuses a key that is given twice, where YAML would silently keep the last.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def read_yaml(path: Path) -> Tree:
    try:
        tree = yaml.load(read_file(path), _TextLoader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or 'it is not there'}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}. Mend it.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, such as `extends: bert-tiny`.")
    nested: Tree = {}
    for key, value in tree.items():
        if value is None and "." not in str(key):  # A section whose keys are all commented out.
            continue
        own = _nest(str(key), value)
        if twice := flatten(own).keys() & flatten(nested).keys():
            raise UserError(f"{path}: {min(twice)} is given twice. Keep one.")
        nested = _merge(nested, own)
    return nested


def _parse_overrides(overrides: Iterable[str]) -> Tree:
    return functools.reduce(_merge, map(_parse_override, overrides), {})


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(
            f"expected KEY=VALUE, such as train.steps=100, but got {override}. "
            "Quote a glob so that the shell leaves it whole: 'data.files=books/*.txt'."
        )
    value: Any = text
    if text == "null" or text.startswith(("[", "{")):
        with contextlib.suppress(yaml.YAMLError):  # Then it is a glob, such as [ab]*.txt.
            value = yaml.load(text, _TextLoader)
    return _nest(key, value)


def _nest(dotted_key: str, value: Any) -> Tree:
    key, dot, rest = dotted_key.partition(".")
    return {key: _nest(rest, value) if dot else value}


def _merge(base: Tree, changes: Tree) -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        both_groups = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_groups else value
    return merged


def _extend(base: Tree, changes: Tree) -> Tree:
    """Merge, except that one objective's or one model's settings are not handed on to another."""
    old, new = flatten(base), flatten(changes)

    def is_replaced(key: str) -> bool:
        return bool(new.get(key)) and new[key] != old.get(key)

    if is_replaced("objective.name") and old.get("objective.name"):
        base = base | {"objective": {}}
    if is_replaced("model.init_from"):
        kept = {key: old[f"model.{key}"] for key in RUN_KEYS if f"model.{key}" in old}
        base = _merge(base | {"model": kept}, {"data": {"tokenizer": None}})
    return _merge(base, changes)
