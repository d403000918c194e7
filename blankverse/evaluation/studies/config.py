"""The definition of a study: the configs to compare, their compute budgets, and how they are evaluated."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from blankverse.configs.loader import as_overrides, list_recipes, read_yaml
from blankverse.configs.settings import Count, Positive, Settings, must_match
from blankverse.configs.validation import Tree, validate
from blankverse.errors import UserError, suggest
from blankverse.finetuning.defaults import TaskName

_STUDIES = Path(__file__).with_name("files")
_TASK_FLAG = re.compile(r"(\w+)=(.+)", re.DOTALL)

Name = Annotated[str, must_match(r"\w[\w.-]*", "Use letters, digits and _.-")]


class DownstreamTask(Settings):
    """A task that each of a study's runs is fine-tuned on."""

    task: TaskName
    train: str
    dev: str
    epochs: Positive = 3
    batch_size: Count = 32
    settings: Tree = {}  # noqa: RUF012


class Study(Settings):
    extends: str | None = None
    """The recipe or config file for arms that do not name their own."""
    settings: Tree = {}  # noqa: RUF012
    """Settings for all arms."""
    arms: Annotated[dict[Name, Tree | None], Field(min_length=1)]
    """Each arm's own settings. The first arm is the baseline for the others."""
    flops: tuple[Positive, ...] = ()
    seeds: Count = 3
    tasks: dict[Name, DownstreamTask] = {}  # noqa: RUF012
    cross_tests: dict[Name, Tree] = {}  # noqa: RUF012
    """Objectives under which each arm that has the necessary heads is scored on the held-out text."""

    @field_validator("flops", mode="before")
    @classmethod
    def _wrap_single(cls, flops: Any) -> Any:
        return flops if isinstance(flops, list | tuple) else (flops,)

    def resolve_arm(self, arm: str) -> tuple[str | None, list[str]]:
        """Return an arm's recipe or file, and its overrides."""
        settings = dict(self.arms[arm] or {})
        return settings.pop("extends", self.extends), [*as_overrides(self.settings), *as_overrides(settings)]


def list_studies() -> list[str]:
    return sorted(path.stem for path in _STUDIES.glob("*.yaml"))


def read_study(sources: Sequence[str], *, flops: Sequence[float], seeds: int | None, tasks: Sequence[str]) -> Study:
    """Read a study from its name or file, or make one from several configs. The flags take precedence."""
    first = sources[0]
    is_built_in = first in list_studies() and not Path(first).is_file()
    path = _STUDIES / f"{first}.yaml" if is_built_in else Path(first).expanduser()
    tree = read_yaml(path) if path.is_file() else {}
    if "arms" not in tree:
        if len(sources) == 1 and not path.is_file() and first not in list_recipes():
            raise UserError(f"{first} is not a study, a recipe or a file. {suggest(first, list_studies())}")
        tree = {"arms": _make_arms(sources)}
    elif len(sources) > 1:
        raise UserError(f"{first} is a study, which lists its own arms. Pass it alone.")
    else:
        tree = _resolve_extends(tree, path.parent)
    tree |= ({"flops": list(flops)} if flops else {}) | ({"seeds": seeds} if seeds else {})
    study = validate(Study, tree)
    if not study.flops:
        raise UserError("no budget is given. Set --flops, such as 1e13 for about two minutes on two cores.")
    added = dict(map(_parse_task_flag, tasks))
    if len(added) < len(tasks):
        raise UserError("two --task folders have the same name. Rename one, or list them in a study's file.")
    return study.model_copy(update={"tasks": study.tasks | added, "flops": tuple(sorted(set(study.flops)))})


def _make_arms(sources: Sequence[str]) -> Tree:
    arms = {_sanitize(re.sub(r"\.ya?ml$", "", Path(source).name)): {"extends": source} for source in sources}
    if len(arms) < len(sources):
        raise UserError("two configs have the same name, which must identify their runs. Rename one.")
    return arms


def _resolve_extends(tree: Tree, folder: Path) -> Tree:
    """Resolve each `extends` relative to the study's folder, as in a config file."""
    found = {key: _resolve_extends(value, folder) if isinstance(value, dict) else value for key, value in tree.items()}
    parent = folder / str(tree.get("extends"))
    return found | ({"extends": str(parent)} if parent.is_file() else {})


def _parse_task_flag(flag: str) -> tuple[str, DownstreamTask]:
    if (parts := _TASK_FLAG.fullmatch(flag)) is None:
        raise UserError(f"--task {flag} should be a task and a folder, as in --task classify=glue/SST-2.")
    folder = Path(parts[2]).expanduser().resolve()
    files = {}
    for split, names in {"train": ["train"], "dev": ["dev", "validation", "valid", "dev_matched"]}.items():
        found = [path for name in names for path in sorted(folder.glob(f"{name}[.-]*"))]
        if len(found) != 1:
            raise UserError(f"--task {flag}: the folder must hold one file named {split}.*, but it has {len(found)}.")
        files[split] = str(found[0])
    return _sanitize(folder.name), validate(DownstreamTask, {"task": parts[1], **files}, ("--task",))


def _sanitize(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name)
