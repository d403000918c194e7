"""The Hugging Face classes that a model can come from or become, and the choice between them."""

from collections.abc import Collection

from blankverse.configs.model import ModelConfig
from blankverse.data_pipeline.tokenizers.tokenizer import Tokenizer
from blankverse.errors import UserError
from blankverse.finetuning.families import task_families
from blankverse.huggingface.families.bert import (
    Albert,
    AlbertWithPairs,
    Bert,
    BertWithPairs,
    ElectraDiscriminator,
    ElectraGenerator,
    Roberta,
)
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.families.gpt2 import Gpt2
from blankverse.huggingface.families.llama import EuroBert, Llama, Qwen2, Qwen3
from blankverse.huggingface.families.modernbert import ModernBert
from blankverse.huggingface.families.t5 import T5
from blankverse.huggingface.families.xlnet import XLNet

FAMILIES: tuple[Family, ...] = (
    Bert(),
    BertWithPairs(),
    ElectraDiscriminator(),
    ElectraGenerator(),
    Roberta(),
    Albert(),
    AlbertWithPairs(),
    ModernBert(),
    EuroBert(),
    XLNet(),
    Gpt2(),
    Llama(),
    Qwen2(),
    Qwen3(),
    T5(),
)
TASK_FAMILIES = task_families(FAMILIES)
KNOWN_TASKS = tuple(sorted({family.task for family in (*FAMILIES, *TASK_FAMILIES)}))


def select_family(model: ModelConfig, task: str | None, tokenizer: Tokenizer, modules: Collection[str] = ()) -> Family:
    """The class that computes exactly this model: the preset's own if it can, else any other.

    Of a model type's classes, it is the one that has a place for more of the model's `modules`.
    """
    candidates = [
        family
        for family in (*FAMILIES, *TASK_FAMILIES)
        if family.task == task and (family.second_head is None or family.second_head.ours in modules)
    ]
    if not candidates:
        raise UserError(
            f"no Hugging Face class computes this objective's model, whose task is {task!r}. "
            f"Use it through blankverse, or give its device half one of the tasks {', '.join(KNOWN_TASKS)}."
        )
    candidates.sort(key=lambda family: (not model.preset.startswith(family.model_type), family.second_head is None))
    for family in candidates:
        if family.obstacle(model, tokenizer) is None:
            return family
    nearest = candidates[0]
    raise UserError(
        f"no Hugging Face class computes this model: {nearest.architecture} needs "
        f"{nearest.obstacle(model, tokenizer)}. Train it so, or use it through blankverse."
    )


def find_family(model_type: object, tensors: Collection[str] = ()) -> Family:
    """Where a model type has several classes, the one whose head the tensors hold, or else the first."""
    candidates = [family for family in FAMILIES if family.model_type == model_type]
    if not candidates:
        known = ", ".join(dict.fromkeys(family.model_type for family in FAMILIES))
        raise UserError(f"its model_type is {model_type}, which blankverse lacks. Use one of: {known}.")
    if fuller := next((one for one in candidates if one.second_head and one.second_head.theirs in tensors), None):
        return fuller
    modules = {name.partition(".")[0] for name in tensors}
    return next((one for one in candidates if one.head and one.head.partition(".")[0] in modules), candidates[0])
