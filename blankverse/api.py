"""The Python API. Each function validates its arguments before importing JAX, to report mistakes quickly."""

import contextlib
import dataclasses
import math
import numbers
import os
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

_DTYPE_NAMES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Load and validate a config.

    If `model.init_from` is set, that model is opened, and downloaded if necessary, to read its architecture.

    Args:
        source: The name of a recipe, or the path of a YAML file.
        overrides: `KEY=VALUE` strings, as on the command line. They take precedence over the file.

    Returns:
        The resolved config, with the objective's defaults filled in.

    Raises:
        UserError: If a file cannot be read, or a setting is unknown, invalid or has no effect.
    """
    config = read_config(source, overrides, _read_inherited_settings)
    checked = Baseline.of(config) if is_baseline(config) else Objective.of(config).for_training()
    warn_if_shadowed(config.objective.name)
    checked.check_effects()
    return checked.config


def _read_inherited_settings(settings: dict[str, Any]) -> dict[str, Any]:
    from blankverse.checkpoint import loader

    return loader.read_inherited_settings(settings)


def train(config: Config) -> "TrainResult":
    """Train in `config.run.dir`, resuming from its latest checkpoint if it has one.

    Args:
        config: A config from `load_config`. Every host of a job must pass the same settings.

    Returns:
        The run folder (`run_dir`), the last `step`, its `metrics`, and the signal that stopped the run, if any
        (`stopped_by`).

    Raises:
        UserError: If the data cannot be read, or the run folder holds a run with other settings.
        RunError: If training fails, for example because the loss is not finite.
    """
    if is_baseline(config):
        baseline = Baseline.of(config)
        from blankverse.baselines import dispatch as baselines

        return baselines.train(baseline)
    objective = Objective.of(config).for_training()
    from blankverse.trainer import train as trainer

    return trainer.train(objective)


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
    """Fine-tune a model on labeled files, and then score and export its best checkpoint.

    Calling it again with the same arguments resumes the run.

    Args:
        model: A run folder, a Hugging Face folder or a Hub name.
        task: "classify", "regress", "tag", "qa" or "text2text".
        train: The training files: a path, a glob or a list of them.
        dev: The validation files. If None, a tenth of `train` is held out.
        out: The run folder to write.
        overrides: `KEY=VALUE` settings, which take precedence over the automatic ones.
        epochs: The number of passes over `train`.
        batch_size: The number of examples per step. They are packed into rows.
        export: Whether to export the best checkpoint to `out/export`.

    Returns:
        The best `step`, its validation `scores`, and the paths of its `predictions` and `export`.

    Raises:
        UserError: If a file or a setting is invalid, or the model does not suit the task.
        RunError: If training fails.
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
    """Choose the settings of a fine-tuning run without starting it. The arguments are those of `finetune`."""
    if not (0 < epochs < math.inf and batch_size > 0):
        raise UserError("--epochs and --batch-size must be finite and above 0.")
    from blankverse.checkpoint.run_folder import RunFolder

    RunFolder(out).check_usable("--out")  # Before another tool's files are read as a run's.
    settings = list(overrides)
    config = read_config(None, settings, _read_inherited_settings, make_base_overrides(model, task, train, dev, out))
    if not issubclass(Objective.host_class_for(config), TaskHost):
        raise UserError(f"{config.objective.name} is not a fine-tuning task. {suggest(task, TASKS)}")
    objective = Objective.of(config)
    objective.check_effects()
    configure_runtime()  # Planning counts the devices, which starts their runtime.
    from blankverse.finetuning.run import FinetunePlan

    return FinetunePlan.create(config, settings, epochs=epochs, batch_size=batch_size)


def load(model: str | Path, *, step: int | None = None) -> Any:
    """Load a model into host memory.

    Args:
        model: A run folder, one of its checkpoints, a Hugging Face folder or a Hub name.
        step: The run's checkpoint to load. By default the best, if the run tracks one, or else the latest.

    Returns:
        A `TrainedModel`, with `config`, `tokenizer`, `params` and `logits`. An n-gram run gives `Ngrams`, and a
        word2vec run gives `WordVectors`.

    Raises:
        UserError: If the model or the step does not exist, or the architecture is not supported.
    """
    from blankverse.baselines.dispatch import load_model
    from blankverse.checkpoint.loader import with_model

    return with_model(model, step, load_model)


def export(
    model: str | Path,
    out: str | Path,
    *,
    step: int | None = None,
    average: int | str | Path | Sequence[int | str | Path] | None = None,
    ema: bool = False,
    verify: bool | None = None,
    overwrite: bool = False,
    dtype: str = "float32",
    shard_size: int | str = "2GB",
    part: str | None = None,
    push: str | None = None,
    public: bool = False,
    as_causal: bool = False,
) -> "ExportResult":
    """Export a model as a folder that Hugging Face transformers can load.

    A baseline, for which transformers has no class, is written in its own format.

    Args:
        model: A run folder, one of its checkpoints, a Hugging Face folder or a Hub name.
        out: The folder to write.
        step: The run's checkpoint to export. By default the best, or else the latest.
        average: What to average the weights over. A number selects the run's last checkpoints, up to `step`. A sequence
            lists steps of the run, or other models to average it with, or both.
        ema: Whether to export the exponential moving average that a run with `train.ema_decay` keeps.
        verify: Whether to compare token ids and logits with transformers. By default they are compared if PyTorch and
            transformers are installed and the model fits in memory.
        overwrite: Whether to replace an unmodified export in `out`.
        dtype: The dtype of the weights: "float32" or "bfloat16".
        shard_size: The maximum size of a weight file, in bytes or as a string such as "500MB".
        part: Another model of the run to export instead, such as ELECTRA's "generator".
        push: A Hub repository to upload the export to.
        public: Whether a repository that `push` creates is public.
        as_causal: Whether to export a prefix LM, although transformers will run it with a causal mask.

    Returns:
        The folder (`out`), the `step`, the transformers class (`architecture`), the models that were `averaged`,
        and what was `verified`.

    Raises:
        UserError: If no transformers class fits the model, the models cannot be averaged, or `out` cannot be written
            or replaced.
        RunError: If verification finds that the export differs from the model.
    """
    if dtype not in _DTYPE_NAMES:
        raise UserError(f"--dtype {dtype} is not supported. Choose float32 or bfloat16.")
    dtype, shard_bytes = _DTYPE_NAMES[dtype], _parse_size(shard_size)
    members = None if average is None else _normalize_average(average)
    if push is None:
        refuse_flags("there is no --push", public=public)
    else:
        hub.check_repository_name(push)
    from blankverse.baselines import export as baselines
    from blankverse.checkpoint.average import open_average
    from blankverse.checkpoint.export import check_destination, export_model
    from blankverse.checkpoint.loader import with_model
    from blankverse.checkpoint.pretrained import PretrainedModel
    from blankverse.checkpoint.verification import missing_packages
    from blankverse.huggingface.manifest import replaceable_files

    out = Path(out).expanduser()
    others = [one for one in members if isinstance(one, str)] if isinstance(members, list) else []
    check_destination(out, model, *others, overwrite=overwrite)
    if verify and (missing := missing_packages()):
        raise UserError(
            "--verify compares the export with transformers, which is not fully installed. "
            f"Run `pip install {missing}`, or export without --verify."
        )
    flags: dict[str, Any] = {"part": part, "verify": verify, "as_causal": as_causal}

    def write(source: PretrainedModel) -> "ExportResult":
        if baselines.has_own_format(source):
            refuse_flags(f"{model} has no class in transformers", **flags, push=push, dtype=dtype != "float32")
            return baselines.export(source, out, overwrite=overwrite)
        replacing = None if push is None else replaceable_files(push)
        result = export_model(source, out, dtype=dtype, shard_bytes=shard_bytes, overwrite=overwrite, **flags)
        if push is None or replacing is None:
            return result
        message = "Export from blankverse" if result.step is None else f"Export from blankverse, step {result.step}"
        if result.averaged or result.ema:
            message += ", with averaged weights"
        address = hub.upload(out, push, private=not public, message=message, replacing=replacing)
        return dataclasses.replace(result, pushed_to=address)

    if members is not None:
        return write(open_average(str(model), step, members, ema=ema, part=part))
    return with_model(model, step, lambda source: write(source.select_ema() if ema else source))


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
    """Evaluate a model on text or, if it is fine-tuned, on labeled files.

    Args:
        model: A run folder, one of its checkpoints, a Hugging Face folder or a Hub name.
        files: A path, a glob or a list of them.
        overrides: `KEY=VALUE` settings, such as `data.seq_len` or `data.text_field`.
        step: The run's checkpoint to evaluate. By default the best, or else the latest.
        stride: The stride of a causal LM's sliding window. By default half a row.
        max_tokens: If set, only this many tokens are read.
        draws: The number of noise samples for a diffusion model's bound.
        pseudo: Whether to compute a masked LM's pseudo-perplexity, by masking each token in turn.
        predictions: A file to which a fine-tuned model writes its predictions.
        interpolate: A second left-to-right model, whose token probabilities are interpolated with those of `model`.
        weight: The weight of that second model. By default 0.5.
        analogies: Whether the files are word analogies, on which to evaluate word vectors.

    Returns:
        Metrics by name: `loss` over `tokens` targets, each loss term, and a causal model's `perplexity` and
        `bits_per_byte`. A diffusion model's `loss` is an upper bound, and comes with its `standard_error`. A fine-tuned
        model gives its task's scores.

    Raises:
        UserError: If the files cannot be read, or an option does not apply to the model.
    """
    if draws is not None and draws < 2:
        raise UserError("--draws must be at least 2, to give a standard error.")
    names = to_file_list(files)
    if not names:
        raise UserError("--data names no file. Give a path, a folder or a glob.")
    for name, count in (("--stride", stride), ("--max-tokens", max_tokens)):
        if count is not None and count < 1:
            raise UserError(f"{name} must be at least 1.")
    if weight is not None and (interpolate is None or not 0 <= weight <= 1):
        raise UserError("--weight is the weight of the model in --interpolate. Give both, with a value from 0 to 1.")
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
    """Generate text: continue a prompt, fill its masks or sentinels, or fill in between it and a suffix.

    Args:
        model: A run folder, a Hugging Face folder, a Hub name, or a model from `load`, which reuses its compiled
            functions from call to call.
        prompt: One prompt, or a batch of them.
        suffix: The text that follows the generated text: one for all prompts, or one for each.
        max_new_tokens: The maximum number of tokens to generate.
        temperature: The sampling temperature, where 0 is greedy. By default 0, or 1 with top-k, top-p or diffusion.
        top_k: If set, sample from this many of the most probable tokens.
        top_p: If set, sample from the most probable tokens that have this total probability (nucleus sampling).
        seed: The random seed for sampling.
        stop: Strings before which generation stops.
        speculative: Whether to use speculative decoding, with drafts from a multi-token prediction model's heads.
        sampler: For diffusion: how to choose the tokens to unmask, "ancestral", "confidence" or "random".
        steps: For diffusion: the number of denoising steps.
        block_length: For diffusion: generate blocks of this many tokens, from left to right.
        dtype: The compute dtype. "auto" is bfloat16 on an accelerator and float32 otherwise.
        step: The run's checkpoint to use, if `model` is not already loaded.
        on_progress: A function that is called with the text so far, as it is generated.

    Returns:
        A `Generation` for one prompt, or a list of them for a batch.

    Raises:
        UserError: If the model cannot generate, or an option is invalid or does not apply to it.
    """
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
        raise UserError("`step` does not apply to a model that is already loaded. Pass it to `load`.")
    from blankverse.baselines.uncached import make_baseline_generator
    from blankverse.checkpoint.trained import TrainedModel
    from blankverse.inference.dispatch import generator_for

    loaded = load(model, step=step) if isinstance(model, str | Path) else model
    if not prompts:
        return []
    generator = generator_for(loaded, dtype) if isinstance(loaded, TrainedModel) else make_baseline_generator(loaded)
    results = generator(prompts, suffixes, request, on_progress)
    return results[0] if isinstance(prompt, str) else results


def _normalize_average(average: object) -> int | list[int | str]:
    """Return a number of checkpoints, or a list of steps and models' names."""

    def convert(value: object) -> int | str:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value)
        if isinstance(value, str | os.PathLike) and str(value):
            return str(value)
        raise UserError(f"--average takes a number of checkpoints, steps or models, not {value!r}.")

    if isinstance(average, Iterable) and not isinstance(average, str):
        if members := list(map(convert, average)):
            return members
    elif isinstance(single := convert(average), str):
        return [single]
    elif single > 0:
        return single
    raise UserError(f"--average {average} selects nothing. Give a number above 0, some steps or other models.")


def _parse_size(size: int | str) -> int:
    with contextlib.suppress(pydantic.ValidationError):
        if (count := pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size)) > 0:
            return count
    raise UserError(f"--shard-size {size} is not a size. Give one such as 500MB or 2GB.")
