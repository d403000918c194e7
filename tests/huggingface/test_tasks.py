"""Every family under every task's head, with random weights, in transformers and back."""

import numpy as np
import pytest
import transformers

import blankverse
from blankverse import RunError
from blankverse.checkpoint.export import export_model
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.huggingface import writer
from blankverse.huggingface.families import all_families
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import Weights
from blankverse.objectives.registry import Objective
from tests.huggingface.support import PUBLISHED, publish
from tests.support import random_params

SETTINGS = {"classify": ["objective.labels=[a,b,c]"], "regress": [], "tag": ["objective.labels=[O,B-X]"], "qa": []}
QUICK = {("roberta pad 0", "regress"), ("xlnet", "classify"), ("gpt2", "classify"), ("llama", "qa"), ("t5 1.1", "tag")}
HEADS = {"tag": "token-classification", "qa": "question-answering"}
CLASSES = {(family.model_type, family.task) for family in all_families() if hasattr(transformers, family.architecture)}
CASES = [
    pytest.param(name, task, marks=() if (name, task) in QUICK else pytest.mark.wide)
    for name in sorted({*PUBLISHED, "roberta pad 0", "modernbert biased"} - {"roberta"})  # Which pads with SEP's id.
    for task in SETTINGS
    if (name.split()[0], HEADS.get(task, "sequence-classification")) in CLASSES
]


def build_finetuned(folder, name, task):
    publish(folder, name)
    return with_head(folder, task)


def with_head(folder, task):
    base = with_model(folder, None, lambda pretrained: pretrained)
    objective = Objective.of(with_overrides(base.config, [f"objective.name={task}", *SETTINGS[task]]))
    tokenizer = base.tokenizer.with_special(objective.special_tokens)
    size = max(len(tokenizer), base.vocab_size)
    params = random_params(AbstractModel(objective.device_half(size)))

    def weights(wanted):
        return Weights(wanted, lambda key, layer: params[key][slice(wanted[key][0]) if layer is None else layer])

    return PretrainedModel("run", objective.config, tokenizer, size, weights, step=1)


def export_verified(pretrained, out):
    return export_model(
        pretrained, out, part=None, dtype="float32", shard_bytes=10**9, verify=True, overwrite=False, as_causal=False
    )


@pytest.mark.parametrize(("name", "task"), CASES)
def test_it_gives_the_same_scores_in_transformers_and_reads_back(name, task, tmp_path):
    pretrained = build_finetuned(tmp_path / "base", name, task)
    assert export_verified(pretrained, tmp_path / "out").logit_difference < 1e-4

    back, (_, _, weights) = blankverse.load(tmp_path / "out"), pretrained.open_complete()
    assert back.config.objective == pretrained.config.objective
    np.testing.assert_array_equal(back.params["task_head.output.kernel"], weights.read("task_head.output.kernel", None))


def test_a_tokenizer_that_joins_a_pair_in_another_way_fails_the_export(tmp_path, monkeypatch):
    pretrained, convert = build_finetuned(tmp_path / "base", "gpt2", "classify"), writer.convert_tokenizer

    def joining_wrongly(tokenizer, framing):
        converted, single = convert(tokenizer, framing), "<|endoftext|> $A <sep> <cls>"
        special = [(text, tokenizer[text]) for text in ("<|endoftext|>", "<sep>", "<cls>")]
        converted.post_processor = type(converted.post_processor)(single, f"{single} $B", special)
        return converted

    monkeypatch.setattr(writer, "convert_tokenizer", joining_wrongly)
    with pytest.raises(RunError, match=r"tokenizer.*pair"):
        export_verified(pretrained, tmp_path / "out")
    assert not (tmp_path / "out").exists()
