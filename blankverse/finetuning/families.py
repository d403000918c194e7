"""The Hugging Face classes for fine-tuning tasks. Each is a pretraining family's backbone with a task's head."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.huggingface.families.family import Family, Json
from blankverse.huggingface.weight_mapping import WeightMap, map_linear, map_norm
from blankverse.models.weights import top_module

_SEQUENCE, _TOKEN, _QA = "sequence-classification", "token-classification", "question-answering"
_CLASS_SUFFIXES = {_SEQUENCE: "SequenceClassification", _TOKEN: "TokenClassification", _QA: "QuestionAnswering"}


class _HeadNames(NamedTuple):
    """The names that transformers gives to one model type's task classes and to the layers of their heads."""

    class_prefix: str
    sequence_dense: str | None
    sequence_output: str
    token_output: str | None = "classifier"
    qa_output: str | None = "qa_outputs"
    """Like `token_output`, it is None if there is no such class."""
    qa_prefix: str | None = None
    """The backbone's name in that class, if it is not the same as in the pretraining class."""


_HEAD_NAMES = {
    "bert": _HeadNames("Bert", "bert.pooler.dense", "classifier"),
    "roberta": _HeadNames("Roberta", "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": _HeadNames("XLMRoberta", "classifier.dense", "classifier.out_proj"),
    "distilbert": _HeadNames("DistilBert", "pre_classifier", "classifier"),
    "albert": _HeadNames("Albert", "albert.pooler", "classifier"),
    "electra": _HeadNames("Electra", "classifier.dense", "classifier.out_proj"),
    "modernbert": _HeadNames("ModernBert", None, "classifier", qa_output="classifier"),
    "eurobert": _HeadNames("EuroBert", "dense", "classifier", qa_output=None),
    "xlnet": _HeadNames("XLNet", "sequence_summary.summary", "logits_proj"),
    "gpt2": _HeadNames("GPT2", None, "score"),
    "llama": _HeadNames("Llama", None, "score", "score", qa_prefix="transformer"),
    "qwen2": _HeadNames("Qwen2", None, "score", "score", qa_prefix="transformer"),
    "qwen3": _HeadNames("Qwen3", None, "score", "score", qa_prefix="transformer"),
    "mistral": _HeadNames("Mistral", None, "score", "score"),
    "smollm3": _HeadNames("SmolLM3", None, "score", "score", qa_prefix="transformer"),
    "gemma2": _HeadNames("Gemma2", None, "score", "score", qa_output=None),
    "gemma3_text": _HeadNames("Gemma3Text", None, "score", token_output=None, qa_output=None),
    "olmo2": _HeadNames("Olmo2", None, "score", token_output=None, qa_output=None),
    "olmo3": _HeadNames("Olmo3", None, "score", token_output=None, qa_output=None),
    "mixtral": _HeadNames("Mixtral", None, "score", "score"),
    "qwen3_moe": _HeadNames("Qwen3Moe", None, "score", "score", qa_prefix="transformer"),
    "starcoder2": _HeadNames("Starcoder2", None, "score", "score", qa_output=None),
    "t5": _HeadNames("T5", "classification_head.dense", "classification_head.out_proj"),
    "mt5": _HeadNames("MT5", "classification_head.dense", "classification_head.out_proj"),
}


class TaskFamily(Family):
    """The class that puts a task's head, whose output layer is named `output`, on the backbone of `base`."""

    is_finetuned = True

    def __init__(self, base: Family, task: str, output: str) -> None:
        self._base = base
        self._names = _HEAD_NAMES[base.model_type]
        self._output = output
        self.model_type, self.prefix, self.extra_token_roles = base.model_type, base.prefix, base.extra_token_roles
        self.task, self.has_experts = task, base.has_experts
        self.pools_sequence = task == _SEQUENCE
        self.splits_logits = task == _QA
        self.auto_class = f"AutoModelFor{_CLASS_SUFFIXES[task]}"
        self.architecture = f"{self._names.class_prefix}For{_CLASS_SUFFIXES[task]}"
        if base.model_type == "xlnet" and task == _QA:
            self.architecture += "Simple"  # The class without this suffix does a beam search.

    @property
    def preset(self) -> str:
        return self._base.preset

    @property
    def pipeline_tag(self) -> str:
        return "text-classification" if self.task == _SEQUENCE else self.task

    def map_weights(self, model: ModelConfig) -> list[WeightMap]:
        maps = [entry for entry in self._base.map_weights(model) if top_module(entry.param_names[0]) == "backbone"]
        if model.stack == "encoder-decoder" and self.task == _TOKEN:
            maps = [entry for entry in maps if ".decoder." not in entry.param_names[0]]
        backbone = [
            replace(entry, hf_name=self._rename(entry.hf_name), aliases=tuple(map(self._rename, entry.aliases)))
            for entry in maps
        ]
        return backbone + self.map_body(model)

    def map_body(self, model: ModelConfig) -> list[WeightMap]:
        maps = map_linear("task_head.output", self._output, bias=not self.pools_sequence or model.stack != "decoder")
        if model.task_head == "normed":
            maps += map_linear("task_head.dense", "head.dense", bias=model.bias)
            maps += map_norm("task_head.norm", "head.norm", bias=model.bias)
        elif self.pools_sequence and self._names.sequence_dense:
            maps += map_linear("task_head.dense", self._names.sequence_dense, bias=True)
        return maps

    def match_layout(self, maps: list[WeightMap], stored_names: Collection[str]) -> list[WeightMap]:
        return self._base.match_layout(maps, stored_names)

    def write_config(self, model: ModelConfig) -> dict[str, Any]:
        return self._base.write_config(model)

    def read_config(self, config: Json) -> dict[str, Any]:
        return self._base.read_config(config)

    def convert(self, model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
        return self._base.convert(model, tokenizer).model_copy(update={"tied_head": model.tied_head})

    def unmet_requirement(self, model: ModelConfig, tokenizer: Tokenizer) -> str | None:
        if model.task_head != model.model_copy(update={"preset": self.preset}).task_head:
            return f"the head of model.preset={self.preset}"
        return self._base.unmet_requirement(model, tokenizer)

    def _rename(self, hf_name: str) -> str:
        """Return a backbone tensor's name in this class, since some keep the backbone under `transformer`."""
        if self._base.task == "seq2seq-lm" and self.task != _QA:
            return f"transformer.{hf_name}"
        if self._names.qa_prefix is not None and self.task == _QA:
            return f"{self._names.qa_prefix}.{hf_name.removeprefix(f'{self.prefix}.')}"
        return hf_name


def build_task_families(families: Sequence[Family]) -> list[TaskFamily]:
    """Build the task classes of each model type, on the backbone of its first pretraining class."""
    built = []
    for model_type, names in _HEAD_NAMES.items():
        base = next(family for family in families if family.model_type == model_type)
        outputs = {_SEQUENCE: names.sequence_output, _TOKEN: names.token_output, _QA: names.qa_output}
        built += [TaskFamily(base, task, output) for task, output in outputs.items() if output is not None]
    return built
