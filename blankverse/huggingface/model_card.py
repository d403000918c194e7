"""The model card. It may be published, so it names no local path."""

from collections.abc import Mapping

import yaml

from blankverse.configs.schema import Config
from blankverse.huggingface.families.family import Family
from blankverse.version import __version__

_PIPELINES = {
    "causal-lm": "text-generation",
    "masked-lm": "fill-mask",
    "sequence-classification": "text-classification",
    "token-classification": "token-classification",
    "question-answering": "question-answering",
}
_FINAL = ("loss", "accuracy", "precision", "recall", "f1", "matthews", "pearson", "spearman", "exact_match")


def model_card(
    name: str,
    config: Config,
    family: Family,
    base_model: str | None,
    history: Mapping[str, float],
    parameters: int,
    caveat: str | None,
) -> str:
    """`history` has the run's last figures and its counts. It is empty for a model that was only converted."""
    header = {"library_name": "transformers", "tags": ["blankverse"]}
    header |= {"pipeline_tag": _PIPELINES[family.task]} if family.task in _PIPELINES else {}
    header |= {"base_model": base_model} if base_model else {}
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {name}\n",
        *[f"> **Warning.** {caveat}\n"] * (caveat is not None),
        f"`{family.architecture}` with {parameters:,} parameters, exported by blankverse {__version__}.\n",
        "```python",
        f"from transformers import {family.auto_class}, AutoTokenizer\n",
        f"model, tokenizer = {family.auto_class}.from_pretrained(path), AutoTokenizer.from_pretrained(path)",
        "```\n",
    ]
    if history:
        lines += _table("Training", _training(config, base_model, history))
    metrics = {f"`{key}`": f"{value:.4f}" for key, value in history.items() if key.endswith(_FINAL)}
    if metrics:
        steps = {key: f"{history[key]:,}" for key in ("logged_step", "validation_step") if key in history}
        lines += _table(
            "Final metrics", metrics | {key.replace("_", " ").capitalize(): one for key, one in steps.items()}
        )
    return "\n".join(lines)


def _training(config: Config, base_model: str | None, history: Mapping[str, float]) -> dict[str, str]:
    settings = ", ".join(f"{key}={value}" for key, value in (config.objective.model_extra or {}).items())
    optimizer = config.optimizer
    return {
        "Objective": f"`{config.objective.name}`" + f" ({settings})" * bool(settings),
        "Started from": base_model or ("a local model" if config.model.init_from else "random weights"),
        "Tokens seen": f"{history.get('tokens', 0):,}",
        "Steps": f"{history['step']:,} of {config.train.steps:,}",
        "Batch": f"{config.train.batch_size:,} rows of {config.data.seq_len:,} positions",
        "Optimizer": f"{optimizer.name}, peak rate {optimizer.learning_rate:g}, {optimizer.schedule} schedule",
    }


def _table(title: str, rows: Mapping[str, str]) -> list[str]:
    return [f"## {title}\n", "| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in rows.items()), ""]
