"""A study: some configs, the compute that each gets, and what they are judged by."""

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


class Downstream(Settings):
    task: TaskName
    train: str
    dev: str
    epochs: Positive = 3
    batch_size: Count = 32
    settings: Tree = {}  # noqa: RUF012


class Study(Settings):
    extends: str | None = None
    """The recipe or file of each arm that names none."""
    settings: Tree = {}  # noqa: RUF012
    """For all arms."""
    arms: Annotated[dict[Name, Tree | None], Field(min_length=1)]
    """Each one's own settings. The others are held against the first."""
    flops: tuple[Positive, ...] = ()
    seeds: Count = 3
    tasks: dict[Name, Downstream] = {}  # noqa: RUF012
    cross_tests: dict[Name, Tree] = {}  # noqa: RUF012
    """Objectives, by which every arm that has their heads is scored on the held-out text."""

    @field_validator("flops", mode="before")
    @classmethod
    def _one_or_many(cls, flops: Any) -> Any:
        return flops if isinstance(flops, list | tuple) else (flops,)

    def source_of(self, arm: str) -> tuple[str | None, list[str]]:
        """Its recipe or file, and its overrides."""
        own = dict(self.arms[arm] or {})
        return own.pop("extends", self.extends), [*as_overrides(self.settings), *as_overrides(own)]


def list_studies() -> list[str]:
    return sorted(path.stem for path in _STUDIES.glob("*.yaml"))


def read_study(sources: Sequence[str], *, flops: Sequence[float], seeds: int | None, tasks: Sequence[str]) -> Study:
    """From one study's name or file, or from configs. What the flags give outranks it."""
    first = sources[0]
    path = (
        _STUDIES / f"{first}.yaml"
        if first in list_studies() and not Path(first).is_file()
        else Path(first).expanduser()
    )
    tree = read_yaml(path) if path.is_file() else {}
    if "arms" not in tree:
        if len(sources) == 1 and not path.is_file() and first not in list_recipes():
            raise UserError(f"{first} is no study, recipe or file. {suggest(first, list_studies())}")
        tree = {"arms": _arms(sources)}
    elif len(sources) > 1:
        raise UserError(f"{first} is a study, and lists its own arms. Name it alone.")
    else:
        tree = _beside(tree, path.parent)
    tree |= ({"flops": list(flops)} if flops else {}) | ({"seeds": seeds} if seeds else {})
    study = validate(Study, tree)
    if not study.flops:
        raise UserError("no budget is given. Set --flops, such as 1e13 for about two minutes on two cores.")
    added = dict(map(_downstream, tasks))
    if len(added) < len(tasks):
        raise UserError("two --task folders have the same name. Rename one, or list them in a study's file.")
    return study.model_copy(update={"tasks": study.tasks | added, "flops": tuple(sorted(set(study.flops)))})


def _arms(sources: Sequence[str]) -> Tree:
    arms = {re.sub(r"[^\w.-]+", "-", re.sub(r"\.ya?ml$", "", Path(one).name)): {"extends": one} for one in sources}
    if len(arms) < len(sources):
        raise UserError("two configs have the same name, and each names its own runs. Rename one.")
    return arms


def _beside(tree: Tree, folder: Path) -> Tree:
    """With the configs that it extends looked for beside it, as a config's own parent is."""
    found = {key: _beside(value, folder) if isinstance(value, dict) else value for key, value in tree.items()}
    parent = folder / str(tree.get("extends"))
    return found | ({"extends": str(parent)} if parent.is_file() else {})


def _downstream(flag: str) -> tuple[str, Downstream]:
    if (parts := _TASK_FLAG.fullmatch(flag)) is None:
        raise UserError(f"--task {flag} should be a task and a folder, as in --task classify=glue/SST-2.")
    folder, files = Path(parts[2]).expanduser().resolve(), {}
    for split, names in {"train": ["train"], "dev": ["dev", "validation", "valid", "dev_matched"]}.items():
        found = [path for name in names for path in sorted(folder.glob(f"{name}[.-]*"))]
        if len(found) != 1:
            raise UserError(f"--task {flag}: the folder must hold one file named {split}.*, and it has {len(found)}.")
        files[split] = str(found[0])
    return re.sub(r"[^\w.-]+", "-", folder.name), validate(Downstream, {"task": parts[1], **files}, ("--task",))
