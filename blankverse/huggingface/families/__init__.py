"""The Hugging Face classes that blankverse imports and exports, and how one is chosen for a model."""

import functools
import pkgutil
from collections.abc import Collection

from blankverse import plugins
from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.huggingface.families.family import Family

# Each is a `module:Class` of this package. Where several classes fit a model, the first is used.
_REGISTERED = (
    "bert:Bert",
    "bert:BertWithPairs",
    "bert:ElectraDiscriminator",
    "bert:ElectraGenerator",
    "bert:Roberta",
    "bert:XlmRoberta",
    "bert:DistilBert",
    "bert:Albert",
    "bert:AlbertWithPairs",
    "modernbert:ModernBert",
    "llama:EuroBert",
    "xlnet:XLNet",
    "gpt2:Gpt2",
    "llama:Llama",
    "llama:Qwen2",
    "llama:Qwen3",
    "llama:Mistral",
    "llama:SmolLM3",
    "gemma:Gemma2",
    "gemma:Gemma3",
    "olmo:Olmo2",
    "olmo:Olmo3",
    "moe:Mixtral",
    "moe:Qwen3Moe",
    "moe:Olmoe",
    "starcoder2:Starcoder2",
    "t5:T5",
    "t5:MT5",
    "gemma:T5Gemma",
)
FAMILIES: tuple[Family, ...] = tuple(pkgutil.resolve_name(f"{__name__}.{path}")() for path in _REGISTERED)
"""The classes with a pretraining head."""


@functools.cache
def all_families() -> tuple[Family, ...]:
    """Return the pretraining classes, and then those that plug-ins derive from them."""
    derived = (family for path in plugins.FAMILY_BUILDERS for family in pkgutil.resolve_name(path)(FAMILIES))
    return (*FAMILIES, *derived)


def known_tasks() -> set[str]:
    """Return the values of `DeviceHalf.task` that have a Hugging Face class."""
    return {family.task for family in all_families()}


def select_family(model: ModelConfig, task: str | None, tokenizer: Tokenizer, modules: Collection[str] = ()) -> Family:
    """Return a class that computes exactly this model.

    The preset's own model type is preferred, and within it the class that holds more of the model's `modules`.
    """
    candidates = [
        family
        for family in all_families()
        if family.task == task and (family.second_head is None or family.second_head.param_name in modules)
    ]
    if not candidates:
        raise UserError(
            f"no Hugging Face class computes this objective's model, whose task is {task!r}. "
            f"Use it through blankverse, or give its device half one of the tasks {', '.join(sorted(known_tasks()))}."
        )
    candidates.sort(key=lambda family: (model.preset.removesuffix("-1.1") != family.preset, family.second_head is None))
    candidates.sort(key=lambda family: family.has_experts != bool(model.experts))
    for family in candidates:
        if family.unmet_requirement(model, tokenizer) is None:
            return family
    nearest = candidates[0]
    raise UserError(
        f"no Hugging Face class computes this model: {nearest.architecture} needs "
        f"{nearest.unmet_requirement(model, tokenizer)}. Train with that, or use the model through blankverse."
    )


def find_family(model_type: object, tensor_names: Collection[str] = ()) -> Family:
    """Return the class of a `model_type`. If it has several, prefer the one whose head is among the tensors."""
    candidates = [family for family in FAMILIES if model_type in _model_types(family)]
    if not candidates:
        known = ", ".join(sorted({name for family in FAMILIES for name in _model_types(family)}))
        raise UserError(f"its model_type is {model_type}, which blankverse does not support. Use one of: {known}.")
    for family in candidates:
        if family.second_head and family.second_head.hf_name in tensor_names:
            return family
    modules = {name.partition(".")[0] for name in tensor_names}
    return next((one for one in candidates if one.head and one.head.partition(".")[0] in modules), candidates[0])


def _model_types(family: Family) -> list[str]:
    return [name for name in (family.model_type, family.container_type) if name is not None]
