"""The runs of a study: each arm, at each budget, with each seed. All have one corpus and one tokenizer."""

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

_TOKENIZER, _MARKER = "tokenizer", ".study"
_FEWEST_STEPS = 10
_NOT_THE_TEXT = {f"data.{key}" for key in ("seq_len", "tokenizer", "built_in_corpus", *NewTokenizer.model_fields)}
_SET_BY_THE_STUDY = ("train.steps", "run.seed", "run.dir")


@dataclass(frozen=True)
class StudyTrial:
    arm: str
    budget: float
    objective: Objective
    flops: float
    """What its whole number of steps comes to."""
    parameters: int
    tokenizer: Tokenizer

    @property
    def config(self) -> Config:
        return self.objective.config

    def is_trained(self) -> bool:
        return self.config.train.steps in RunFolder(self.config.run.dir).saved_steps()


def check_study_folder(out: Path) -> None:
    """Refuse a folder in which a study would replace a file that no study wrote."""
    check_run_path(out, "--out")
    names = set(list_folder(out))
    if REPORT in names:
        check_writable(out / REPORT, "the study's report", SIGNATURE)
    if _TOKENIZER in names and (out / _TOKENIZER / _MARKER).exists():
        names.remove(_TOKENIZER)
    if (foreign := names & {_TOKENIZER, RESULTS}) and not _has_begun(out):
        raise UserError(f"--out {out} is not a study, and one would replace its {min(foreign)}. Choose another --out.")


def _has_begun(out: Path) -> bool:
    return any("run.json" in list_folder(out / "runs" / name / "seed-0") for name in list_folder(out / "runs"))


def plan_trials(study: Study, arms: Mapping[str, Config], out: Path) -> list[StudyTrial]:
    """A seed's runs come before the next seed's, so that an interrupted study is even."""
    objectives = {arm: Objective.of(config) for arm, config in arms.items()}
    _check_alike(objectives)
    shared = _shared_tokenizer(objectives, out)
    trials = []
    for arm, config in arms.items():
        objective = Objective.of(with_overrides(config, [*shared, f"run.dir={out}"]))  # Never a run of its own.
        tokenizer = find_tokenizer_of_run(objective)
        model, fields = objective.device_half(len(tokenizer)), objective.host_half(tokenizer).fields
        a_step = model.training_flops(fields) * config.train.batch_size
        size = AbstractModel(model).size
        for budget in study.flops:
            if (steps := round(budget / a_step)) < _FEWEST_STEPS:
                raise UserError(
                    f"--flops {budget:g} is only {steps} step(s) of {arm}, which takes {a_step:.3g} for each. "
                    "Raise it, or lower train.batch_size."
                )
            for seed in range(study.seeds):
                folder = resolve_path(out) / "runs" / f"{arm}-{budget:g}".replace("+", "") / f"seed-{seed}"
                settings = [
                    f"{key}={value}" for key, value in zip(_SET_BY_THE_STUDY, (steps, seed, folder), strict=True)
                ]
                own = Objective.of(with_overrides(objective.config, settings))
                trials.append(StudyTrial(arm, budget, own, steps * a_step, size, tokenizer))
    return sorted(trials, key=lambda trial: (trial.config.run.seed, trial.budget))


def yardstick(config: Config, tokenizer: Tokenizer) -> str:
    """A validation loss depends on the objective and its settings, the tokens, the rows, and what a position sees."""
    data = config.data.model_dump(mode="json", exclude={"tokenizer", "built_in_corpus", *NewTokenizer.model_fields})
    measured = config.objective.model_dump(mode="json"), config.model.stack, config.eval.max_rows
    pieces = tokenizer.pieces()
    return json_hash([*measured, data, [pieces[index] for index in tokenizer.ordinary_ids]])[:12]


def _check_alike(objectives: Mapping[str, Objective]) -> None:
    texts = {arm: flatten(one.config.data.model_dump(mode="json"), "data.") for arm, one in objectives.items()}
    first = next(iter(texts))
    for arm, objective in objectives.items():
        if objective.has_own_loader or objective.config.run.branch_from is not None:
            raise UserError(f"{arm} is a task or a branch, and a study pretrains from step 0. Tasks go in --task.")
        keys = sorted((texts[arm].keys() | texts[first].keys()) - _NOT_THE_TEXT)
        if key := next((key for key in keys if texts[arm].get(key) != texts[first].get(key)), None):
            raise UserError(f"{first} and {arm} differ in {key}, and must read the same documents. Set it for all.")


def _shared_tokenizer(objectives: Mapping[str, Objective], out: Path) -> list[str]:
    """Left to itself, each arm would train one that has room for its own special tokens, and so other words."""
    configs = [objective.config for objective in objectives.values()]
    data = configs[0].data
    if not list_folder(out / "runs"):
        data.require_files()
    if any(one.data.tokenizer or one.model.init_from for one in configs):
        return []
    if any(one.data.new_tokenizer() != data.new_tokenizer() for one in configs):
        logger.warning("the arms differ in data.vocab_size or data.kind, so each has its own tokenizer")
        return []
    corpora = [locate(*data.all_sets()[name]) for name in data.training_sources()]
    if not all(isinstance(corpus, Corpus) for corpus in corpora):
        return []
    if is_remote(out):
        raise UserError("a study in a bucket cannot keep its own tokenizer. Set data.tokenizer.")
    special = list(dict.fromkeys(name for objective in objectives.values() for name in objective.special_tokens))
    # Until a run has begun, it may be a dry run's, of other text.
    if not ((folder := resolve_path(out) / _TOKENIZER).exists() and _has_begun(out)):
        tokenizer = cached_tokenizer(corpora, data.new_tokenizer(), special, cache_folder(configs[0].run.cache_dir))  # type: ignore[arg-type]
        with staged_folder(folder, "--out", replace=True) as draft:
            tokenizer.write(draft)
            (draft / _MARKER).touch()
    return [f"data.tokenizer={folder}"]
