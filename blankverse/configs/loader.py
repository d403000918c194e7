"""Loading a config from a recipe or a YAML file, with `KEY=VALUE` overrides."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from blankverse.configs.defaults import derive_learning_rate, with_values
from blankverse.configs.effects import no_effect_error
from blankverse.configs.equivalence import diff_models, format_settings
from blankverse.configs.model import CONTEXT_KEYS, RUN_KEYS, UPCYCLING_KEYS, ModelConfig, select_model_class
from blankverse.configs.phases import (
    check_first_phase,
    edit_phases,
    prepare_phases,
    resolve_length,
    without_phase_keys,
)
from blankverse.configs.schema import ALTERNATIVES, Config, Provenance, ProvenanceKind
from blankverse.configs.timeline import SCHEDULE_KEYS
from blankverse.configs.validation import Tree, flatten, merge, nest, validate
from blankverse.errors import UserError, suggest
from blankverse.storage.files import is_remote, list_folder, read_file, resolve_path, to_path

_RECIPES = Path(__file__).with_name("recipes")
_PATHS = ("run.dir", "run.cache_dir", "run.branch_from", "model.init_from", "data.tokenizer")


def list_recipes() -> dict[str, str]:
    """Return the name and description of each built-in recipe. The description is the comment on its first line."""
    paths = sorted(_RECIPES.glob("*.yaml"))
    return {path.stem: path.read_text("utf-8").splitlines()[0].removeprefix("# ") for path in paths}


def read_config(
    source: str | Path | None,
    overrides: Iterable[str],
    read_inherited: Callable[[Tree], Tree],
    defaults: Iterable[str] = (),
) -> Config:
    """Read a config, and validate all but the objective's own settings, whose schema this package cannot import.

    Args:
        source: A recipe's name or a YAML file, if there is one.
        overrides: The user's `KEY=VALUE` overrides.
        read_inherited: Called with the settings by dotted key, it returns the defaults that `model.init_from` gives.
        defaults: Overrides that a command supplies, which rank like a recipe's values.
    """
    merged = _MergedConfig().extend(_parse_overrides(defaults), "recipe")
    if source is not None:
        path = _locate(str(source), Path())
        merged = _read_with_parents(path, merged.extend({"run": {"dir": f"runs/{path.stem}"}}, "recipe"), ())
        if path.name == "config.yaml" and (path.parent / "run.json").exists():
            # A run may have been moved or copied since it began.
            merged = merged.extend({"run": {"dir": str(path.parent)}}, "stored")
    merged = merged.extend(_parse_overrides(overrides), "user")
    tree = _expand_sources(merged.tree)
    if (init_from := flatten(tree).get("model.init_from")) and isinstance(init_from, str):
        _refuse_unknown_keys(tree)  # Before a download.
        inherited = read_inherited(flatten(tree))
        if inherited.get("model", {}).get("experts"):  # A recipe's experts are only for upcycling a dense model.
            keys = (f"model.{key}" for key in UPCYCLING_KEYS)
            tree = _without(tree, [key for key in keys if merged.kind(key) != "user"])
        tree = merge(inherited, tree)
    config = _build_config(tree, merged.provenance)
    check_first_phase(config)
    if merged.replaced_model is not None:
        _check_context(config, validate(select_model_class(merged.replaced_model), merged.replaced_model, ("model",)))
    if config.model.init_from is not None and config.is_inherited("optimizer.learning_rate"):
        config = with_values(config, {"optimizer.learning_rate": derive_learning_rate(config)})
    return config


def _expand_sources(tree: Tree) -> Tree:
    """Replace the source named `*` with a source for each file or folder that its glob matches."""
    sources = tree["data"].get("sources") if isinstance(tree.get("data"), dict) else None
    if not (isinstance(sources, dict) and isinstance(shared := sources.get("*"), dict)):
        return tree
    folder, slash, pattern = str(shared.get("files")).rstrip("/").rpartition("/")
    found: Tree = {}
    for entry in sorted(entry for entry in list_folder(to_path(folder + slash or ".")) if fnmatchcase(entry, pattern)):
        # Files that differ only in their extensions, such as a Megatron pair, are one source.
        if name := entry.partition(".")[0]:
            found.setdefault(name, shared | {"files": []})["files"].append(folder + slash + entry)
    if not found:
        raise UserError(
            f"data.sources.*.files={shared.get('files')} matches nothing. Give one glob with a wildcard in its last "
            "part only, as in stores/*."
        )
    named = {name: source for name, source in sources.items() if name != "*"}
    return tree | {"data": tree["data"] | {"sources": merge(found, named)}}


def _build_config(tree: Tree, provenance: Mapping[str, Provenance]) -> Config:
    config = validate(Config, prepare_phases(tree)).with_provenance(provenance)
    # The schema drops the keys of other stacks, so `Config.check_effects` cannot see their values.
    for name, spec in ModelConfig.all_fields().items():
        key = f"model.{name}"
        if name in type(config.model).model_fields or key not in config.given:
            continue
        with contextlib.suppress(ValidationError):
            if TypeAdapter(spec.rebuild_annotation()).validate_python(tree["model"][name]) == spec.default:
                continue
        if config.rank("model.stack") <= config.rank(key):
            raise no_effect_error(config, key, "model.stack")
    return resolve_length(config)


def _check_context(config: Config, stored: ModelConfig) -> None:
    """Refuse context settings that differ from the new model's, since they may be the user's or the old model's."""
    keys = {key for key in CONTEXT_KEYS if f"model.{key}" not in config.given}
    with_stored_context = config.model.model_copy(update=stored.model_dump(include=keys))
    if changed := diff_models(config.model, with_stored_context):
        raise UserError(
            f"the stored config has {format_settings(changed)}, and model.init_from={config.model.init_from} has "
            f"{format_settings(config.model.model_dump(include=set(changed)))}. Choose the values with overrides."
        )


def override_keys(overrides: Iterable[str]) -> list[str]:
    return list(flatten(_parse_overrides(overrides)))


def as_overrides(settings: Tree, section: str = "") -> list[str]:
    flat = flatten(settings, section)
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in flat.items()]


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    tree = config.model_dump(mode="json")
    provenance = dict.fromkeys(flatten(tree), Provenance("stored")) if config.provenance is None else config.provenance
    merged = _MergedConfig(tree, provenance).extend(_parse_overrides(overrides), "user")
    return _build_config(merged.tree, merged.provenance)


def to_yaml(config: Config) -> str:
    # The phases give the run's length, so that one can be added to the file without a second edit.
    tree = config.model_dump(mode="json", exclude={"train": {"steps", "tokens"} if config.phases else {"tokens"}})
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _refuse_unknown_keys(tree: Tree) -> None:
    try:
        Config.model_validate(tree)
    except ValidationError as error:
        if any(detail["type"] == "extra_forbidden" for detail in error.errors()):
            validate(Config, tree)


def _locate(source: str, folder: Path) -> Path:
    if is_remote(source):
        return to_path(source)
    path = folder / Path(source).expanduser()
    if not path.is_file() and any(recipe.name == f"{source}.yaml" for recipe in _RECIPES.iterdir()):
        return _RECIPES / f"{source}.yaml"
    if path.is_file():
        return path
    if path.suffix.lower() in (".yaml", ".yml") or "/" in source:
        raise UserError(f"there is no config file {path}. `blankverse recipes` lists the built-in ones.")
    raise UserError(f"{source} is neither a recipe nor a file. {suggest(source, list_recipes())}")


def _read_with_parents(path: Path, base: "_MergedConfig", children: tuple[Path, ...]) -> "_MergedConfig":
    if resolve_path(path) in children:
        raise UserError(f"{path} extends itself. Remove one `extends:` from the cycle.")
    tree = read_yaml(path)
    if (parent := tree.pop("extends", None)) is not None:
        base = _read_with_parents(_locate(str(parent), path.parent), base, (*children, resolve_path(path)))
    return base.extend(tree, "recipe" if path.parent == _RECIPES else "stored" if is_resolved(tree) else "user")


def is_resolved(tree: Tree) -> bool:
    """Return whether a file is a run's config.yaml or a copy of one. Nobody writes all of these keys by hand."""
    return {"cluster.coordinator", "cluster.join_seconds", "launch.notice_seconds"} <= flatten(tree).keys()


class _TextLoader(yaml.SafeLoader):
    """A loader that leaves scalars as text for the schema to parse, so that a folder named 010 is not the number 8.

    It also refuses duplicate keys, of which YAML would silently keep the last.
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
        raise UserError(f"cannot read {path}: {error.strerror or 'no such file'}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}. Fix it.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold settings, such as `extends: bert-tiny`.")
    nested: Tree = {}
    for key, value in tree.items():
        if value is None and "." not in str(key):  # A section whose keys are all commented out.
            continue
        own = nest({str(key): value})
        if duplicates := flatten(own).keys() & flatten(nested).keys():
            raise UserError(f"{path}: {min(duplicates)} is given twice. Keep one.")
        nested = _merge_with_phases(nested, own)
    return nested


def _parse_overrides(overrides: Iterable[str]) -> Tree:
    return functools.reduce(_merge_with_phases, map(_parse_override, overrides), {})


def _merge_with_phases(base: Tree, changes: Tree) -> Tree:
    """Merge, and apply any edits of numbered phases to the list of them."""
    if isinstance(changes.get("phases"), dict) and not isinstance(base.get("phases", {}), dict):
        changes = changes | {"phases": edit_phases(base["phases"] or [], changes["phases"])}
    return merge(base, changes)


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(
            f"expected KEY=VALUE, such as train.steps=100, but got {override}. "
            "Quote a glob so that the shell does not expand it: 'data.files=books/*.txt'."
        )
    value: Any = text
    if text == "null" or (text.startswith(("[", "{")) and key not in _PATHS):
        with contextlib.suppress(yaml.YAMLError):  # Then it is a glob, such as [ab]*.txt.
            value = yaml.load(text, _TextLoader)
    return nest({key: value})


def _without(tree: Tree, keys: Iterable[str]) -> Tree:
    for section, name in (key.split(".") for key in keys):
        if isinstance(tree.get(section), dict):
            tree = tree | {section: {key: value for key, value in tree[section].items() if key != name}}
    return tree


@dataclass(frozen=True)
class _MergedConfig:
    """The files and overrides that have been merged so far, and which of them set each key."""

    tree: Tree = field(default_factory=dict)
    provenance: Mapping[str, Provenance] = field(default_factory=dict)
    replaced_model: Tree | None = None
    """The model of a stored config whose `model.init_from` has been replaced."""

    def extend(self, changes: Tree, kind: ProvenanceKind) -> "_MergedConfig":
        """Merge in `changes`. If they replace the objective or the base model, drop the old one's settings."""
        base, old, new = self, flatten(self.tree), flatten(changes)

        def is_replaced(key: str) -> bool:
            return bool(new.get(key)) and new[key] != old.get(key)

        if is_replaced("objective.name") and old.get("objective.name"):
            base = replace(base, tree=base.tree | {"objective": {}})
        if is_replaced("model.init_from"):
            base = base._drop_model()
        origin = Provenance(kind, 1 + max((origin.rank for origin in self.provenance.values()), default=0))
        provenance = {**base.provenance, **dict.fromkeys(new, origin)}
        tree = _without(base.tree, base._replaced_lengths(new, kind))
        if tree.get("phases") and "phases" not in new:
            tree = tree | {"phases": without_phase_keys(tree["phases"], self._superseded_in_phases(old, new))}
        if any(key.startswith("phases.") and key.split(".")[2:] in (["steps"], ["tokens"]) for key in new):
            provenance["phases"] = origin
        tree = _merge_with_phases({"phases": []} | tree, changes)
        if old.get("phases") and not tree.get("phases") and not {"train.steps", "train.tokens"} & flatten(tree).keys():
            raise UserError("phases gave the run's length. Without them, set train.steps or train.tokens.")
        # Sections that were dropped take their keys with them. Defaults that were filled in have no provenance.
        kept = flatten(tree).keys() | {key for key in provenance if key.startswith("phases.") and "phases" not in new}
        return _MergedConfig(tree, {key: provenance[key] for key in provenance if key in kept}, base.replaced_model)

    def _replaced_lengths(self, new: Tree, kind: ProvenanceKind) -> set[str]:
        """Return the keys whose lengths `new` gives in another unit, and a recipe's ramp if it sets the batch size."""
        keys = {ALTERNATIVES[key] for key in new.keys() & ALTERNATIVES if new[key] is not None}
        if "train.batch_size" in new and kind != "recipe" and self.kind("train.ramp_from") == "recipe":
            keys |= {"train.ramp_from", "train.ramp_steps", "train.ramp_tokens"}
        return keys - new.keys()

    def _superseded_in_phases(self, old: Tree, new: Tree) -> set[str]:
        """Return patterns of the keys that `new` takes over from the phases.

        An override of a recipe, or one that comes with a branch from a stored config, is meant for the whole run.
        Otherwise it changes the base settings, and the phases stay as they were written.
        """
        if not (self.kind("phases") == "recipe" or (self.kind("phases") == "stored" and new.get("run.branch_from"))):
            return set()
        keys = new.keys() | {ALTERNATIVES[key] for key in new.keys() & ALTERNATIVES}
        if "objective.name" in keys and new["objective.name"] != old.get("objective.name"):
            keys.add("objective.*")
        if "optimizer.schedule" in keys:
            keys |= SCHEDULE_KEYS
        if "model.init_from" in keys:
            keys |= {"optimizer.learning_rate", *(f"model.{key}" for key in CONTEXT_KEYS)}
        return keys

    def kind(self, key: str) -> ProvenanceKind | None:
        return self.provenance[key].kind if key in self.provenance else None

    def _drop_model(self) -> "_MergedConfig":
        """Drop the tokenizer, and the architecture but for its experts. The user's own stay if they set the context."""
        model = self.tree["model"] if isinstance(self.tree.get("model"), dict) else {}
        kinds = {key: origin.kind for key, origin in self.provenance.items()}
        own = {key for key in model if kinds.get(f"model.{key}") == "user"}
        kept = RUN_KEYS | UPCYCLING_KEYS | (own if own & {*CONTEXT_KEYS, "max_positions"} else set())
        tree = self.tree | {"model": {key: model[key] for key in model if key in kept}}
        if kinds.get("objective.shift") == "stored":
            tree = _without(tree, ["objective.shift"])
        provenance, was_continued = dict(self.provenance), bool(model.get("init_from"))
        if kinds.get("optimizer.learning_rate") == "stored" and not was_continued:
            del provenance["optimizer.learning_rate"]  # It was meant for random weights, like a recipe's.
        stored_model = model if kinds.get("model.width") == "stored" and was_continued else None
        return _MergedConfig(merge(tree, {"data": {"tokenizer": None}}), provenance, stored_model)
