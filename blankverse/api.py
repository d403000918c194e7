"""The functions of the Python API. Each imports JAX only once it has work for it."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic

from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.configs.loader import read_config
from blankverse.configs.schema import Config
from blankverse.configs.validation import validate_flags
from blankverse.errors import UserError, refuse_flags, suggest
from blankverse.finetuning.defaults import Files, make_base_overrides, to_file_list
from blankverse.finetuning.host import TaskHost
from blankverse.inference.request import OnProgress, Precision, Request, Sampler
from blankverse.objectives.registry import Objective, warn_if_shadowed
from blankverse.parallel.xla_flags import configure_runtime
from blankverse.plugins import TASKS
from blankverse.storage import hub

if TYPE_CHECKING:
    from blankverse.baselines.ngram.model import Ngrams
    from blankverse.checkpoint.export import ExportResult
    from blankverse.checkpoint.trained import TrainedModel
    from blankverse.finetuning.run import FinetunePlan, FinetuneResult
    from blankverse.trainer.train import TrainResult

logger = logging.getLogger(__name__)

_DTYPE_NAMES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a recipe or a YAML file, apply `KEY=VALUE` overrides, and check the result.

    A `model.init_from` is opened, and downloaded if need be, for its architecture.
    """
    config = read_config(source, overrides, _architecture_of)
    checked = Baseline.of(config) if is_baseline(config) else Objective.of(config).for_training()
    warn_if_shadowed(config.objective.name)
    checked.config.check_effects(checked.settings)
    return checked.config


def _architecture_of(init_from: str, run_dir: str) -> dict[str, Any]:
    from blankverse.checkpoint import loader

    return loader.read_architecture(init_from, run_dir)


def train(config: Config) -> "TrainResult":
    """Train in `config.run.dir`, going on from its latest checkpoint if it has one."""
    if is_baseline(config):
        baseline = Baseline.of(config)
        from blankverse.baselines import dispatch as baselines

        return baselines.train(baseline)
    objective = Objective.of(config).for_training()
    from blankverse.trainer import train as start

    return start.train(objective)


def finetune(
    model: str | Path,
    task: str,
    train: Files,
    dev: Files | None,
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    epochs: float = 3,
    batch_size: int = 32,
    export: bool = True,
) -> "FinetuneResult":
    """Train on labelled files in the run folder `out`, and then score and export the best step.

    `batch_size` counts examples, which are packed into rows. With no `dev`, a tenth of `train` is held out.
    """
    return plan_finetuning(model, task, train, dev, out, overrides, epochs, batch_size).run(export=export)


def plan_finetuning(
    model: str | Path,
    task: str,
    train: Files,
    dev: Files | None,
    out: str | Path,
    overrides: Iterable[str],
    epochs: float,
    batch_size: int,
) -> "FinetunePlan":
    if not (0 < epochs < math.inf and batch_size > 0):
        raise UserError("--epochs or --batch-size is not above 0. Raise it.")
    from blankverse.checkpoint.run_folder import RunFolder

    RunFolder(out).check_usable("--out")  # Before another tool's files are read as a run's.
    settings = list(overrides)
    config = read_config(None, settings, _architecture_of, make_base_overrides(model, task, train, dev, out))
    if not issubclass(Objective.host_class_for(config), TaskHost):
        raise UserError(f"{config.objective.name} is no task for labelled files. {suggest(task, TASKS)}")
    Objective.of(config).config.check_effects(Objective.of(config).settings)
    configure_runtime()  # Planning counts the devices, which starts their runtime.
    from blankverse.finetuning.run import FinetunePlan

    return FinetunePlan.create(config, settings, epochs=epochs, batch_size=batch_size)


def load(model: str | Path, *, step: int | None = None) -> Any:
    """A Hugging Face model, or the model at a kept step of a run; by default its best, or else the latest.

    It is a `TrainedModel`; or from a baseline's run, `Ngrams` or `WordVectors`.
    """
    from blankverse.baselines.dispatch import load_model
    from blankverse.checkpoint.loader import with_model

    return with_model(model, step, load_model)


def export(
    model: str | Path,
    out: str | Path,
    *,
    step: int | None = None,
    verify: bool | None = None,
    overwrite: bool = False,
    dtype: str = "float32",
    shard_size: int | str = "2GB",
    part: str | None = None,
    push: str | None = None,
    public: bool = False,
    as_causal: bool = False,
) -> "ExportResult":
    """Write a folder that transformers loads.

    Its token ids and logits are verified if PyTorch and transformers are installed and the model fits in memory.
    `verify=True` insists on that, and `verify=False` skips it.
    """
    if dtype not in _DTYPE_NAMES:
        raise UserError(f"--dtype {dtype} is not offered. Choose float32 or bfloat16.")
    shard_bytes = _bytes(shard_size)
    if push is None:
        refuse_flags("there is no --push", public=public)
    else:
        hub.check_repository_name(push)
    from blankverse.baselines import export as baselines
    from blankverse.checkpoint.export import check_destination, export_model
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.checkpoint.verification import missing_packages
    from blankverse.huggingface.manifest import replaceable_files

    out = Path(out).expanduser()
    check_destination(out, model, overwrite=overwrite)
    if verify and (missing := missing_packages()):
        raise UserError(
            "--verify compares the export with transformers, which is not fully installed. "
            f"Run `pip install {missing}`, or export without --verify."
        )
    flags: dict[str, Any] = {"part": part, "verify": verify, "as_causal": as_causal}

    def write(source: PretrainedModel) -> "ExportResult":
        if baselines.has_own_format(source):
            refuse_flags(
                f"{model} has no class in transformers", **flags, push=push, dtype=_DTYPE_NAMES[dtype] != "float32"
            )
            return baselines.export(source, out, overwrite=overwrite)
        replacing = None if push is None else replaceable_files(push)
        result = export_model(
            source, out, dtype=_DTYPE_NAMES[dtype], shard_bytes=shard_bytes, overwrite=overwrite, **flags
        )
        if push is None or replacing is None:
            return result
        message = "Export from blankverse" if result.step is None else f"Export from blankverse, step {result.step}"
        address = hub.upload(out, push, private=not public, message=message, replacing=replacing)
        return dataclasses.replace(result, pushed_to=address)

    return with_model(model, step, write)


def evaluate(
    model: str | Path,
    files: Files,
    overrides: Iterable[str] = (),
    *,
    step: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    draws: int | None = None,
    pseudo: bool = False,
    predictions: str | Path | None = None,
    interpolate: str | Path | None = None,
    weight: float | None = None,
    analogies: bool = False,
) -> dict[str, float]:
    """The `loss` over `tokens` targets, each term, and a causal model's `perplexity` and `bits_per_byte`.

    A diffusion model's `loss` is a bound, from that many `draws` of noise, and comes with its `standard_error`.
    `pseudo` masks each token in turn. A fine-tuned model gets its task's scores, and can write its `predictions`.
    `interpolate` names a second model, whose chances get that `weight`. `analogies` are for word vectors.
    """
    if draws is not None and draws < 2:
        raise UserError("--draws gives a standard error, which needs at least two. Raise it.")
    names = to_file_list(files)
    for name, count in (("--data", len(names)), ("--stride", stride), ("--max-tokens", max_tokens)):
        if count is not None and count < 1:
            raise UserError(f"{name} is empty or under 1. Give at least one.")
    if weight is not None and (interpolate is None or not 0 <= weight <= 1):
        raise UserError("--weight is the share of the model in --interpolate. Give both, with a weight from 0 to 1.")
    from blankverse.baselines import evaluation as baselines
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.evaluation.dispatch import EvalOptions, score

    options = EvalOptions(names, list(overrides), stride, max_tokens, draws, pseudo, predictions)

    def score_model(source: PretrainedModel) -> dict[str, float]:
        if analogies or interpolate is not None or is_baseline(source.config):
            return baselines.score(source, options, interpolate=interpolate, weight=weight, analogies=analogies)
        return score(source, options)

    return with_model(model, step, score_model)


def generate(
    model: "str | Path | TrainedModel | Ngrams",
    prompt: str | Sequence[str] = "",
    *,
    suffix: str | Sequence[str] | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    speculative: bool = False,
    sampler: Sampler | None = None,
    steps: int | None = None,
    block_length: int | None = None,
    dtype: Precision = "auto",
    step: int | None = None,
    on_progress: OnProgress | None = None,
) -> Any:
    """A `Generation` for a prompt, or a list of them for a batch. A model from `load` keeps what it has compiled."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "speculative": speculative}
    diffusion = {"sampler": sampler, "steps": steps, "block_length": block_length}
    request = validate_flags(Request, max_new_tokens=max_new_tokens, stop=stop, dtype=dtype, **sampling, **diffusion)
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    suffixes = [suffix] * len(prompts) if isinstance(suffix, str) else suffix
    if suffixes is not None and len(suffixes) != len(prompts):
        raise UserError(f"there are {len(prompts)} prompt(s) and {len(suffixes)} suffixes. Give one, or one for each.")
    if any(re.search("[\ud800-\udfff]", text) for text in (*prompts, *(suffixes or ()))):
        raise UserError("the prompt or the suffix has bytes that are not UTF-8. Check the terminal's encoding.")
    if step is not None and not isinstance(model, str | Path):
        raise UserError("a model that is loaded has its step already. Pass `step` to `load`.")
    from blankverse.baselines.uncached import make_baseline_generator
    from blankverse.checkpoint.trained import TrainedModel
    from blankverse.inference.dispatch import generator_for

    loaded = load(model, step=step) if isinstance(model, str | Path) else model
    if not prompts:
        return []
    generator = generator_for(loaded, dtype) if isinstance(loaded, TrainedModel) else make_baseline_generator(loaded)
    results = generator(prompts, suffixes, request, on_progress)
    return results[0] if isinstance(prompt, str) else results


def _bytes(size: int | str) -> int:
    try:
        count = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size)
    except pydantic.ValidationError:
        count = pydantic.ByteSize(0)
    if count <= 0:
        raise UserError(f"--shard-size {size} is not a size. Give one such as 500MB or 2GB.")
    return count
