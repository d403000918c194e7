"""Resolves the `objective` section of a config to the two halves that it names."""

import functools
import importlib.metadata
import logging
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from blankverse import plugins
from blankverse.configs.effects import find_disabling_key
from blankverse.configs.resume import with_stored_defaults
from blankverse.configs.schema import Config, ObjectiveConfig, PhaseConfig
from blankverse.configs.settings import Settings
from blankverse.configs.timeline import Timeline, lay_out, naming_errors
from blankverse.configs.validation import flatten, nest, validate
from blankverse.data_pipeline.tokenizers.tokenizer import SENTINEL, Tokenizer
from blankverse.errors import UserError, suggest
from blankverse.objectives.alignment import inherit_shift
from blankverse.objectives.host_half import Host, HostHalf, LoaderHost

if TYPE_CHECKING:
    from blankverse.objectives.device_half import DeviceHalf

logger = logging.getLogger(__name__)

_ENTRY_POINTS = "blankverse.objectives"

_registered: dict[str, str | type[HostHalf]] = {
    "causal": "blankverse.objectives.causal.host:CausalHost",
    "mlm": "blankverse.objectives.masked.host:MlmHost",
    "nsp": "blankverse.objectives.masked.host:NspHost",
    "sop": "blankverse.objectives.masked.host:SopHost",
    "sbo": "blankverse.objectives.masked.host:SboHost",
    "rtd": "blankverse.objectives.masked.host:RtdHost",
    "span": "blankverse.objectives.seq2seq.host:SpanHost",
    "prefix": "blankverse.objectives.seq2seq.host:PrefixHost",
    "ul2": "blankverse.objectives.seq2seq.host:Ul2Host",
    "plm": "blankverse.objectives.masked.plm.host:PlmHost",
    "fim": "blankverse.objectives.causal.host:FimHost",
    "mtp": "blankverse.objectives.causal.host:MtpHost",
    "mdlm": "blankverse.objectives.diffusion.host:MdlmHost",
    "llada": "blankverse.objectives.diffusion.host:LladaHost",
    "d3pm": "blankverse.objectives.diffusion.host:D3pmHost",
    "sedd": "blankverse.objectives.diffusion.host:SeddHost",
    "diffusion-lm": "blankverse.objectives.diffusion.host:DiffusionLmHost",
    "block-diffusion": "blankverse.objectives.diffusion.block.host:BlockDiffusionHost",
    **plugins.OBJECTIVES,
}

OBJECTIVE_OF_TASK = {
    "causal-lm": "causal",
    "masked-lm": "mlm",
    "token-detection": "rtd",
    "seq2seq-lm": "span",
    "permutation-lm": "plm",
}
"""The objective that a Hugging Face model is assumed to have been trained with, given the task of its head."""


def register_objective(name: str, host_half: type[HostHalf]) -> None:
    """Register an objective in this process. An entry point or an import path also works in other processes.

    Args:
        name: The value of `objective.name` that selects it.
        host_half: Its subclass of `HostHalf`, which names the device half.

    Raises:
        UserError: If another objective has that name.
    """
    if name in plugins.TASKS or name in plugins.STANDALONE or _registered.setdefault(name, host_half) is not host_half:
        raise UserError(f"an objective named {name} is already registered. Choose another name.")


def objectives() -> dict[str, str | type[HostHalf]]:
    """Return every objective that reads a token store: its host class or that class's import path, by name."""
    installed = importlib.metadata.entry_points(group=_ENTRY_POINTS)
    return {entry.name: entry.value for entry in installed} | _registered


def warn_if_shadowed(name: str) -> None:
    """Warn if an installed objective has a built-in one's name. The built-in one always wins."""
    if name in plugins.STANDALONE or name in plugins.TASKS or isinstance(_registered.get(name), str):
        for entry in importlib.metadata.entry_points(group=_ENTRY_POINTS, name=name):
            logger.warning(f"{name} is built in. To use the installed one, set objective.name={entry.value}")


def is_findable(name: str) -> bool:
    """Return whether another process, which has not called `register_objective`, can find an objective."""
    return isinstance(objectives().get(name, name), str)


def all_special_tokens() -> list[str]:
    """Return the special tokens that every objective needs at its default settings."""
    tokens: list[str] = []
    for name in objectives():
        try:
            host_class = get_host_class(name)
            tokens += host_class.special_tokens(validate(host_class.settings_schema, {}, ("objective",)))
        except UserError as error:  # A broken plug-in must not prevent training a tokenizer.
            logger.warning("the special tokens of the objective %s are left out: %s", name, error)
    # Sentinels go last, so that the vocabulary ends in the first of them, as T5's does.
    return sorted(dict.fromkeys(tokens), key=lambda name: bool(SENTINEL.fullmatch(name)))


@dataclass(frozen=True)
class Objective:
    """A config's objective, with its settings validated."""

    config: Config
    """The config with the objective's defaults filled in, so that a stored run does not depend on them."""
    host_class: type[Host]
    settings: Settings

    @classmethod
    def of(cls, config: Config) -> "Objective":
        """Validate a config's objective, and check it against the rest of the config."""
        name, host_class = config.objective.name, cls.host_class_for(config)
        settings = validate(host_class.settings_schema, config.objective.model_extra or {}, ("objective",))
        settings = settings.for_batch_size(config.train.batch_size)
        if config.model.stack != host_class.stack:
            hint = f"(model.preset={config.model.preset}). Change the preset or the stack."
            if config.model.init_from:
                hint = f"(model.init_from={config.model.init_from}). Choose a recipe or an objective for that stack."
            raise UserError(
                f"objective.name={name} needs model.stack={host_class.stack}, but it is {config.model.stack} {hint}"
            )
        if not (config.train.isolate_documents or host_class.may_join_documents):
            raise UserError(f"train.isolate_documents=false is only for causal objectives, not {name}. Leave it out.")
        host_class.check(settings, config.data.seq_len)
        complete = ObjectiveConfig(name=name, **settings.model_dump(mode="json"))
        return cls(_with_phase_defaults(config.model_copy(update={"objective": complete})), host_class, settings)

    @staticmethod
    def host_class_for(config: Config) -> type[Host]:
        return get_host_class(config.objective.name).for_model(config.model)

    @property
    def has_own_loader(self) -> bool:
        return issubclass(self.host_class, LoaderHost)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.config, self.settings)

    @functools.cached_property
    def phases(self) -> list["Objective"]:
        """The objective under the settings of each of the timeline's phases."""
        objectives, steps = [], self.config.train.steps
        for phase in self.timeline.phases:
            with naming_errors(phase.name):
                objectives.append(Objective.of(phase.config))
                own = objectives[-1].settings.scheduled_changes(steps)
                if own != (scheduled := self.settings.scheduled_changes(steps)):
                    key = next(iter((own or scheduled).values()))[0]
                    raise UserError(f"objective.{key} and the value that it schedules belong outside `phases`.")
                if objectives[-1].has_own_loader and not self.has_own_loader:
                    raise UserError("objective.name cannot change to a fine-tuning task. Use `blankverse finetune`.")
                if self.has_own_loader and (fixed := next(filter(_changes_rows, phase.changes), None)):
                    raise UserError(f"{fixed} cannot change while fine-tuning, as the examples are packed only once.")
        return objectives

    def at(self, step: int) -> "Objective":
        return self.phases[self.timeline.index(step)]

    def for_training(self) -> "Objective":
        """Check every phase against the run's data, and fill in what a task finds there, such as its labels."""
        config, data = self.config, self.config.data
        for phase, objective in zip(self.timeline.phases, self.phases, strict=True):
            for name, key in objective.host_class.named_sources(objective.settings).items():
                if name not in (known := data.sources.keys() | data.validation.keys()):
                    hint = suggest(name, known) if known else "Set data.sources, or leave it out."
                    with naming_errors(phase.name):
                        raise UserError(f"{key} names {name}, which is not a source. {hint}")
        if issubclass(self.host_class, LoaderHost):
            found = self.host_class.settings_from_data(self.settings, data)
            config = config.model_copy(update={"objective": config.objective.model_copy(update=found)})
        return Objective.of(_with_parsed_phases(config))

    def check_effects(self) -> None:
        """Refuse a setting of the user's that has no effect in the phase that gives it, nor in any later one."""

        def check(config: Config, settings: Settings, keys: Iterable[str], later: Sequence[Objective]) -> None:
            idle = [key for key in keys if all(find_disabling_key(one.config, key, one.settings) for one in later)]
            config.check_effects(settings, idle)

        check(self.config, self.settings, self.config.given, self.phases[1:])
        for index, (phase, own) in enumerate(zip(self.timeline.phases, self.phases, strict=True)):
            with naming_errors(phase.name):
                check(own.config, own.settings, sorted(phase.changes.keys() & own.config.given), self.phases[index:])

    def with_stored_settings(self, stored: Config | None) -> "Objective":
        """Apply the remembered settings of the run that this one resumes or branches from, if there is one."""
        return self if stored is None else Objective.of(with_stored_defaults(self.config, stored, self.settings))

    @property
    def special_tokens(self) -> list[str]:
        """The special tokens of every phase."""
        return list(dict.fromkeys(name for one in self.phases for name in one.host_class.special_tokens(one.settings)))

    def host_half(self, tokenizer: Tokenizer) -> Host:
        host = self.host_class(self.settings, tokenizer, self.config.data.seq_len)
        model = self.config.sized_model()
        # A position past the table would silently read its last row.
        decoder = host.fields.get("decoder_positions") if model.positions == "learned" else None
        if decoder is not None and decoder.shape[0] > (model.max_positions or 0):
            raise UserError(
                f"the decoder's rows have {decoder.shape[0]} positions, which exceeds model.max_positions="
                f"{model.max_positions}. Raise that, or make the targets shorter."
            )
        return host

    @property
    def device_class(self) -> type["DeviceHalf"]:
        return _import(self.host_class.device_half)

    def device_half(self, tokens: int) -> "DeviceHalf":
        model = self.config.sized_model()
        return self.device_class(self.settings, model, model.vocab_size(tokens))


def _changes_rows(key: str) -> bool:
    return key == "data.seq_len" or key.startswith("objective.")


def _with_phase_defaults(config: Config) -> Config:
    """Give each phase that changes the objective the stack that it needs, and any shift that it inherits."""
    for index, entry in enumerate(config.phases):
        if (name := entry.changes.get("objective.name")) is None:
            continue
        earlier = lay_out(config.model_copy(update={"phases": config.phases[:index]}))[-1]
        with naming_errors(earlier.name):
            settings, model = Objective.of(earlier.config).settings, earlier.config.model
        with naming_errors(f"phase {index + 1}"):
            host = get_host_class(str(name)).for_model(model)
        # No objective comes before the first phase, unless the run starts from a model.
        shift = inherit_shift(host.settings_schema, settings, model.stack if index or model.init_from else host.stack)
        defaults: dict[str, Any] = flatten(shift, "objective.")
        if host.stack != model.stack:
            defaults["model.stack"] = host.stack
        entry = PhaseConfig(steps=entry.steps, tokens=entry.tokens, **nest(defaults | entry.changes))
        config = config.model_copy(update={"phases": (*config.phases[:index], entry, *config.phases[index + 1 :])})
    return config


def _with_parsed_phases(config: Config) -> Config:
    """Replace the text that a file gave for the phases' settings with the validated values."""
    entries = []
    for entry, phase in zip(config.phases, lay_out(config), strict=False):
        values = flatten(Objective.of(phase.config).config.model_dump(mode="json"))
        changes = {key: values.get(key, value) for key, value in phase.changes.items()}
        if "objective.name" in changes:  # With its defaults, so that a stored run does not depend on them.
            changes |= {key: value for key, value in values.items() if key.startswith("objective.")}
        entries.append(PhaseConfig(steps=entry.steps, tokens=entry.tokens, **nest(changes)))
    return config.model_copy(update={"phases": tuple(entries)})


def get_host_class(name: str) -> type[Host]:
    """Return the host class for an `objective.name`, which is a registered name or an import path."""
    if name in plugins.STANDALONE:
        raise UserError(f"this needs a neural language model, and {name} is not one. Use another objective.")
    found = name if ":" in name else (_registered | plugins.TASKS).get(name) or objectives().get(name)
    if found is None:
        known = [*objectives(), *plugins.TASKS, *plugins.STANDALONE]
        raise UserError(f"objective.name={name} is not an objective. {suggest(name, known)}")
    host_class = _import(found) if isinstance(found, str) else found
    if not (isinstance(host_class, type) and issubclass(host_class, HostHalf | LoaderHost)):
        raise UserError(f"objective.name={name} is not a host half. Name a subclass of blankverse's HostHalf.")
    return host_class


def _import(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"objective.name: cannot import {path} ({error}). Install its package, or add it to PYTHONPATH."
        ) from None
