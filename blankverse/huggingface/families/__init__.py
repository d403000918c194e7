"""The Hugging Face classes that a model can become, and the choice between them."""

from blankverse.configs.schema import ModelConfig
from blankverse.errors import UserError
from blankverse.huggingface.families.bert import BERT, ELECTRA_DISCRIMINATOR, ELECTRA_GENERATOR
from blankverse.huggingface.families.family import Family
from blankverse.huggingface.families.gpt2 import GPT2
from blankverse.huggingface.families.llama import LLAMA
from blankverse.huggingface.families.t5 import T5

FAMILIES = (BERT, ELECTRA_DISCRIMINATOR, ELECTRA_GENERATOR, GPT2, LLAMA, T5)


def family_for(model: ModelConfig, task: str | None) -> Family:
    """The class that computes exactly this model: the preset's own if it can, else any other."""
    candidates = [family for family in FAMILIES if family.task == task]
    if not candidates:
        raise UserError("no Hugging Face class computes this objective's model.")
    candidates.sort(key=lambda family: not model.preset.startswith(family.model_type))
    for family in candidates:
        if not family.obstacles(model):
            return family
    needs = ", ".join(candidates[0].obstacles(model))
    raise UserError(f"no Hugging Face class computes this model: {candidates[0].architecture} needs {needs}.")
