"""The classes for fine-tuning tasks. Each is a family's backbone, under some prefix, and a head."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import Family, Json
from blankverse.huggingface.weight_mapping import WeightMap, linear, norm
from blankverse.models.weights import top_module

_SUMMARY, _TAGS, _ANSWERS = "sequence-classification", "token-classification", "question-answering"
_NAMES = {_SUMMARY: "SequenceClassification", _TAGS: "TokenClassification", _ANSWERS: "QuestionAnswering"}


class _Heads(NamedTuple):
    """What the classes of one model type call their modules."""

    stem: str
    summary_dense: str | None
    summary: str
    tags: str = "classifier"
    answers: str = "qa_outputs"


_HEADS = {
    "bert": _Heads("Bert", "bert.pooler.dense", "classifier"),
    "roberta": _Heads("Roberta", "classifier.dense", "classifier.out_proj"),
    "albert": _Heads("Albert", "albert.pooler", "classifier"),
    "electra": _Heads("Electra", "classifier.dense", "classifier.out_proj"),
    "modernbert": _Heads("ModernBert", None, "classifier", answers="classifier"),
    "eurobert": _Heads("EuroBert", "dense", "classifier"),
    "xlnet": _Heads("XLNet", "sequence_summary.summary", "logits_proj"),
    "gpt2": _Heads("GPT2", None, "score"),
    "llama": _Heads("Llama", None, "score", "score"),
    "qwen2": _Heads("Qwen2", None, "score", "score"),
    "qwen3": _Heads("Qwen3", None, "score", "score"),
    "t5": _Heads("T5", "classification_head.dense", "classification_head.out_proj"),
}

_MISSING = {("eurobert", _ANSWERS)}


class TaskFamily(Family):
    def __init__(self, base: Family, task: str) -> None:
        self._base, self._heads = base, _HEADS[base.model_type]
        self.model_type, self.prefix, self.task = base.model_type, base.prefix, task
        self.more_token_roles = base.more_token_roles
        self.auto_class = f"AutoModelFor{_NAMES[task]}"
        is_simple = (base.model_type, task) == ("xlnet", _ANSWERS)  # XLNet has a second, with a beam search.
        self.architecture = f"{self._heads.stem}For{_NAMES[task]}" + "Simple" * is_simple

    def table(self, model: ModelConfig) -> list[WeightMap]:
        is_encoder_alone = model.stack == "encoder-decoder" and self.task == _TAGS
        rules = [
            dataclasses.replace(rule, theirs=self._moved(rule.theirs), aliases=tuple(map(self._moved, rule.aliases)))
            for rule in self._base.table(model)
            if top_module(rule.ours[0]) == "backbone" and not (is_encoder_alone and ".decoder." in rule.ours[0])
        ]
        return rules + self.body(model)

    def body(self, model: ModelConfig) -> list[WeightMap]:
        heads, is_summary = self._heads, self.task == _SUMMARY
        output = {_SUMMARY: heads.summary, _TAGS: heads.tags, _ANSWERS: heads.answers}[self.task]
        rules = linear("task_head.output", output, bias=not is_summary or model.stack != "decoder")
        if model.task_head == "normed":
            rules += linear("task_head.dense", "head.dense", bias=model.bias)
            rules += norm("task_head.norm", "head.norm", bias=model.bias)
        elif is_summary and heads.summary_dense:
            rules += linear("task_head.dense", heads.summary_dense, bias=True)
        return rules

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return self._base.write(model)

    def read(self, config: Json) -> dict[str, Any]:
        return self._base.read(config)

    def recast(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return self._base.recast(model, tokenizer).model_copy(update={"tied_head": model.tied_head})

    def obstacle(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if model.task_head != model.model_copy(update={"preset": self.model_type}).task_head:
            return f"the head of model.preset={self.model_type}"
        return self._base.obstacle(model, tokenizer)

    def _moved(self, name: str) -> str:
        if self.model_type == "t5" and self.task != _ANSWERS:
            return f"transformer.{name}"
        if self._base.task == "causal-lm" and self.task == _ANSWERS:
            return f"transformer.{name.removeprefix(f'{self.prefix}.')}"
        return name


def task_families(families: Iterable[Family]) -> tuple[TaskFamily, ...]:
    """On the first class of each model type."""
    firsts = {family.model_type: family for family in reversed(list(families))}
    classes = ((model_type, task) for model_type in _HEADS for task in _NAMES if (model_type, task) not in _MISSING)
    return tuple(TaskFamily(firsts[model_type], task) for model_type, task in classes)
