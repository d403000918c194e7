"""Planning a study's runs: each arm, at each budget, with each seed. All share one corpus and one tokenizer."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from blankverse.checkpoint.run_folder import RunFolder
from blankverse.checkpoint.run_paths import check_run_path
from blankverse.configs.data import NewTokenizer
from blankverse.configs.loader import with_overrides
from blankverse.configs.schema import Config
from blankverse.configs.validation import flatten
from blankverse.data_pipeline.cache import cache_folder, cached_tokenizer
from blankverse.data_pipeline.discovery import locate
from blankverse.data_pipeline.readers.corpus import Corpus
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.evaluation.page import SIGNATURE
from blankverse.evaluation.studies.config import Study
from blankverse.evaluation.studies.results import RESULTS
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from blankverse.storage.files import check_writable, is_remote, json_hash, list_folder, resolve_path, staged_folder
from blankverse.trainer.inputs import find_tokenizer_of_run

logger = logging.getLogger(__name__)

REPORT = "report.html"

_TOKENIZER = "tokenizer"
_MARKER = ".study"
_MIN_STEPS = 10
_TOKENIZER_KEYS = {"tokenizer", "built_in_corpus", *NewTokenizer.model_fields}


@dataclass(frozen=True)
class StudyTrial:
    arm: str
    budget: float
    objective: Objective
    flops: float
    """The compute actually used, after rounding the budget to whole steps."""
    parameters: int
    tokenizer: Tokenizer

    @property
    def config(self) -> Config:
        return self.objective.config

    def is_trained(self) -> bool:
        return self.config.train.steps in RunFolder(self.config.run.dir).saved_steps()


def check_study_folder(out: Path) -> None:
    """Reject a folder in which the study would overwrite a file that no study wrote."""
    check_run_path(out, "--out")
    names = set(list_folder(out))
    if REPORT in names:
        check_writable(out / REPORT, "the study's report", SIGNATURE)
    if _TOKENIZER in names and (out / _TOKENIZER / _MARKER).exists():
        names.remove(_TOKENIZER)
    if (foreign := names & {_TOKENIZER, RESULTS}) and not _has_started(out):
        raise UserError(f"--out {out} is not a study, and its {min(foreign)} would be replaced. Choose another --out.")


def _has_started(out: Path) -> bool:
    return any("run.json" in list_folder(out / "runs" / name / "seed-0") for name in list_folder(out / "runs"))


def plan_trials(study: Study, arms: Mapping[str, Config], out: Path) -> list[StudyTrial]:
    """Return the trials ordered by seed, so that an interrupted study has a similar number of seeds for each arm."""
    objectives = {arm: Objective.of(config) for arm, config in arms.items()}
    for arm, config in arms.items():
        if config.phases or config.train.ramp_from:
            key = "phases" if config.phases else "train.ramp_from"
            raise UserError(f"{arm} has {key}, and a study budgets steps that all cost the same. Set {key}=null.")
    _check_same_data(objectives)
    shared = _share_tokenizer(objectives, out)
    trials = []
    for arm, config in arms.items():
        # The study's folder is never itself a run, so no stored tokenizer is found there.
        objective = Objective.of(with_overrides(config, [*shared, f"run.dir={out}"]))
        tokenizer = find_tokenizer_of_run(objective)
        model, fields = objective.device_half(len(tokenizer)), objective.host_half(tokenizer).fields
        step_flops = model.training_flops(fields) * config.train.batch_size
        size = AbstractModel(model).size
        for budget in study.flops:
            if (steps := round(budget / step_flops)) < _MIN_STEPS:
                raise UserError(
                    f"--flops {budget:g} is only {steps} step(s) of {arm}, at {step_flops:.3g} per step. "
                    "Raise it, or lower train.batch_size."
                )
            for seed in range(study.seeds):
                folder = resolve_path(out) / "runs" / f"{arm}-{budget:g}".replace("+", "") / f"seed-{seed}"
                overrides = [f"train.steps={steps}", f"run.seed={seed}", f"run.dir={folder}"]
                seeded = Objective.of(with_overrides(objective.config, overrides))
                trials.append(StudyTrial(arm, budget, seeded, steps * step_flops, size, tokenizer))
    return sorted(trials, key=lambda trial: (trial.config.run.seed, trial.budget))


def compute_comparability_key(config: Config, tokenizer: Tokenizer) -> str:
    """Hash what a validation loss depends on: the objective, the tokens, the rows, and the attention pattern."""
    data = config.data.model_dump(mode="json", exclude=_TOKENIZER_KEYS)
    measured = config.objective.model_dump(mode="json"), config.model.stack, config.eval.max_rows
    changes = (item for phase in config.phases for item in phase.changes.items())
    if later := [(key, value) for key, value in changes if key.startswith(("objective.", "data."))]:
        data["phases"] = later
    pieces = tokenizer.pieces()
    return json_hash([*measured, data, [pieces[index] for index in tokenizer.ordinary_ids]])[:12]


def _check_same_data(objectives: Mapping[str, Objective]) -> None:
    first, settings = next(iter(objectives)), {}
    for arm, objective in objectives.items():
        if objective.has_own_loader or objective.config.run.branch_from is not None:
            raise UserError(f"{arm} is a task or a branch, but a study pretrains from step 0. Use --task for a task.")
        data = objective.config.data.model_dump(mode="json", exclude={"seq_len", *_TOKENIZER_KEYS})
        settings[arm] = flatten(data, "data.")
        for key in sorted(settings[arm].keys() | settings[first].keys()):
            if settings[arm].get(key) != settings[first].get(key):
                raise UserError(f"{first} and {arm} differ in {key}, but must read the same data. Set it for all arms.")


def _share_tokenizer(objectives: Mapping[str, Objective], out: Path) -> list[str]:
    """Train one tokenizer for all arms, and return the override that selects it, if there can be one.

    Otherwise each arm would train its own, with room for its own special tokens and thus a different vocabulary.
    """
    configs = [objective.config for objective in objectives.values()]
    data = configs[0].data
    if not list_folder(out / "runs"):
        data.require_files()
    if any(config.data.tokenizer or config.model.init_from for config in configs):
        return []
    if any(config.data.new_tokenizer() != data.new_tokenizer() for config in configs):
        logger.warning("the arms differ in data.vocab_size or data.kind, so each has its own tokenizer")
        return []
    corpora = [locate(*data.all_sets()[name]) for name in data.training_sources()]
    if not all(isinstance(corpus, Corpus) for corpus in corpora):
        return []
    if is_remote(out):
        raise UserError("a study in a bucket cannot keep its own tokenizer. Set data.tokenizer.")
    special = list(dict.fromkeys(name for objective in objectives.values() for name in objective.special_tokens))
    # Until a run has started, an existing tokenizer may come from a dry run on different text.
    if not ((folder := resolve_path(out) / _TOKENIZER).exists() and _has_started(out)):
        tokenizer = cached_tokenizer(corpora, data.new_tokenizer(), special, cache_folder(configs[0].run.cache_dir))  # type: ignore[arg-type]
        with staged_folder(folder, "--out", replace=True) as staging:
            tokenizer.write(staging)
            (staging / _MARKER).touch()
    return [f"data.tokenizer={folder}"]
