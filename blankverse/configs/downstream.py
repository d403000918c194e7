"""The `downstream` section: what to evaluate during training, besides the validation loss."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from blankverse.configs.data import FilesConfig
from blankverse.configs.effects import Needs, unless
from blankverse.configs.settings import Count, CountOrZero, Settings

_HAS_TASKS = Needs("downstream.choices", lambda config: config.downstream.has_tasks)


class ClozeTask(FilesConfig):
    max_examples: Count = 1000


class ChoiceTask(ClozeTask):
    template: str | None = None
    choices: tuple[str, ...] = ()
    shots: CountOrZero = 0


class ProbeTask(ClozeTask):
    dev: tuple[str, ...]
    task: Literal["classify", "regress", "tag"] = "classify"
    label: str | None = None
    texts: tuple[str, ...] | None = None

    @field_validator("dev", "texts", mode="before")
    @classmethod
    def _one_to_tuple(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value


class TextTask(FilesConfig):
    max_tokens: Count = 1_000_000


class DownstreamConfig(Settings):
    every: Annotated[Count | None, _HAS_TASKS] = 1000
    """Steps between [downstream evaluations](monitoring.md#downstream-evaluation). The last step is evaluated too."""
    choices: dict[str, ChoiceTask] = {}  # noqa: RUF012
    """Named multiple-choice sets. Each has `files`, and may have `template`, `choices`, `shots` and `max_examples`."""
    cloze: dict[str, ClozeTask] = {}  # noqa: RUF012
    """Named cloze sets. Each has `files`, and may have `max_examples`."""
    probes: dict[str, ProbeTask] = {}  # noqa: RUF012
    """Named linear probes. Each has `files` and `dev`, and may have `task`, `label`, `texts` and `max_examples`."""
    text: dict[str, TextTask] = {}  # noqa: RUF012
    """Named texts on which to measure the loss and the bits per byte. Each has `files`, and may have `max_tokens`."""
    prompts: tuple[str, ...] = ()
    """Prompts from which to generate a sample each."""
    max_new_tokens: Annotated[Count, unless("downstream.prompts", ())] = 32
    """Length of each sample."""

    @field_validator("choices", "cloze", "probes", "text", mode="before")
    @classmethod
    def _drop_nulls(cls, tasks: Any) -> Any:
        if isinstance(tasks, dict):
            return {name: task for name, task in tasks.items() if task is not None}
        return {} if tasks is None else tasks

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_to_tuple(cls, prompts: Any) -> Any:
        return (prompts,) if isinstance(prompts, str) else prompts or ()

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        uses = Counter(section.split(".", 2)[2] for section in self.tasks)
        for section, task in self.tasks.items():
            name = section.split(".", 2)[2]
            if not re.fullmatch(r"[\w-]+", name) or uses[name] > 1:
                raise ValueError(f"{section} needs a name of its own, of letters, digits, - and _. Rename it")
            if task.files is None:
                raise ValueError(f"{section}.files is not set")
            if isinstance(task, ChoiceTask) and len(task.choices) == 1:
                raise ValueError(f"{section}.choices has only one choice. Give one for each label")
        return self

    @property
    def tasks(self) -> dict[str, FilesConfig]:
        """Every task that reads files, by its section of the config."""
        groups = ("choices", "cloze", "probes", "text")
        return {f"downstream.{group}.{name}": task for group in groups for name, task in getattr(self, group).items()}

    @property
    def has_tasks(self) -> bool:
        return bool(self.tasks or self.prompts)
