"""The model card of an export. It may be published, so it contains no local path."""

from collections.abc import Mapping, Sequence

import yaml

from blankverse.configs.schema import Config
from blankverse.huggingface.families.family import Family
from blankverse.version import __version__

_METRICS = ("loss", "accuracy", "precision", "recall", "f1", "matthews", "pearson", "spearman", "exact_match")
_STEP_LABELS = {"logged_step": "Logged step", "validation_step": "Validation step"}


def render_model_card(
    name: str,
    config: Config,
    family: Family,
    base_model: str | None,
    history: Mapping[str, float],
    num_params: int,
    warning: str | None,
    *,
    averaged: Sequence[str] = (),
    is_ema: bool = False,
) -> str:
    """Return README.md.

    `history` has a run's counters and latest metrics, and is empty for a converted model. `averaged` describes each
    member of an average.
    """
    header = {"library_name": "transformers", "tags": ["blankverse"]}
    if family.pipeline_tag:
        header["pipeline_tag"] = family.pipeline_tag
    if base_model:
        header["base_model"] = base_model
    lines = [f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n", f"# {name}\n"]
    if warning is not None:
        lines.append(f"> **Warning.** {warning}\n")
    lines += [
        f"`{family.architecture}` with {num_params:,} parameters, exported by blankverse {__version__}.\n",
        "```python",
        f"from transformers import {family.auto_class}, AutoTokenizer\n",
        f"model, tokenizer = {family.auto_class}.from_pretrained(path), AutoTokenizer.from_pretrained(path)",
        "```\n",
    ]
    if history:
        lines += _render_table("Training", _describe_training(config, base_model, history))
    if averaged or is_ema:
        lines += _render_averaging(averaged, is_ema)
    elif metrics := {f"`{key}`": f"{value:.4f}" for key, value in history.items() if key.endswith(_METRICS)}:
        steps = {label: f"{history[key]:,}" for key, label in _STEP_LABELS.items() if key in history}
        lines += _render_table("Final metrics", metrics | steps)
    return "\n".join(lines)


def _describe_training(config: Config, base_model: str | None, history: Mapping[str, float]) -> dict[str, str]:
    objective, optimizer = f"`{config.objective.name}`", config.optimizer
    if settings := ", ".join(f"{key}={value}" for key, value in (config.objective.model_extra or {}).items()):
        objective += f" ({settings})"
    return {
        "Objective": objective,
        "Started from": base_model or ("a local model" if config.model.init_from else "random weights"),
        "Tokens seen": f"{history.get('tokens', 0):,}",
        "Steps": f"{history['step']:,} of {config.train.steps:,}",
        "Batch": f"{config.train.batch_size:,} rows of {config.data.seq_len:,} positions",
        "Optimizer": f"{optimizer.name}, peak rate {optimizer.learning_rate:g}, {optimizer.schedule} schedule",
    }


def _render_averaging(averaged: Sequence[str], is_ema: bool) -> list[str]:
    ema = "the exponential moving average (EMA) that training kept"
    if averaged:
        intro = f"These weights are the uniform average of{f' {ema} at each of' if is_ema else ''}:\n"
        lines = [intro, *(f"- {member}" for member in averaged), ""]
    else:
        lines = [f"These weights are {ema}.\n"]
    return ["## Weight averaging\n", *lines, "Training's metrics are left out, as they describe other weights.\n"]


def _render_table(title: str, rows: Mapping[str, str]) -> list[str]:
    return [f"## {title}\n", "| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items()), ""]
