"""Every family under every task's head, with random weights, in transformers and back."""

import numpy as np
import pytest

import blankverse
from blankverse import RunError
from blankverse.checkpoint.export import export_model
from blankverse.checkpoint.loader import with_model
from blankverse.checkpoint.pretrained import PretrainedModel
from blankverse.configs.loader import with_overrides
from blankverse.huggingface import writer
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import Weights
from blankverse.objectives.registry import Objective
from tests.huggingface.support import PUBLISHED, publish
from tests.support import random_params

SETTINGS = {"classify": ["objective.labels=[a,b,c]"], "regress": [], "tag": ["objective.labels=[O,B-X]"], "qa": []}
QUICK = {("roberta pad 0", "regress"), ("xlnet", "classify"), ("gpt2", "classify"), ("llama", "qa"), ("t5 1.1", "tag")}
CASES = [
    pytest.param(name, task, marks=[pytest.mark.wide] * ((name, task) not in QUICK))
    for name in sorted({*PUBLISHED, "roberta pad 0", "modernbert biased"} - {"roberta"})  # Which pads with SEP's id.
    for task in SETTINGS
]


def fine_tuned(folder, name, task):
    publish(folder, name)
    return with_head(folder, task)


def with_head(folder, task):
    base = with_model(folder, None, lambda source: source)
    objective = Objective.of(with_overrides(base.config, [f"objective.name={task}", *SETTINGS[task]]))
    tokenizer = base.tokenizer.with_special(objective.special_tokens)
    size = max(len(tokenizer), base.vocab_size)
    params = random_params(AbstractModel(objective.device_half(size)))

    def weights(wanted):
        return Weights(wanted, lambda key, layer: params[key][slice(wanted[key][0]) if layer is None else layer])

    return PretrainedModel("run", objective.config, tokenizer, size, weights, step=1)


def exported(source, out):
    return export_model(
        source, out, part=None, dtype="float32", shard_bytes=10**9, verify=True, overwrite=False, as_causal=False
    )


@pytest.mark.parametrize(("name", "task"), CASES)
def test_it_gives_the_same_scores_in_transformers_and_reads_back(name, task, tmp_path):
    source = fine_tuned(tmp_path / "base", name, task)
    assert exported(source, tmp_path / "out").logit_difference < 1e-4

    back, (_, _, weights) = blankverse.load(tmp_path / "out"), source.open_complete()
    assert back.config.objective == source.config.objective
    np.testing.assert_array_equal(back.params["task_head.output.kernel"], weights.read("task_head.output.kernel", None))


def test_a_tokenizer_that_joins_a_pair_in_another_way_fails_the_export(tmp_path, monkeypatch):
    source, convert = fine_tuned(tmp_path / "base", "gpt2", "classify"), writer.convert_tokenizer

    def joining_wrongly(tokenizer, framing):
        converted, single = convert(tokenizer, framing), "<|endoftext|> $A <sep> <cls>"
        special = [(text, tokenizer[text]) for text in ("<|endoftext|>", "<sep>", "<cls>")]
        converted.post_processor = type(converted.post_processor)(single, f"{single} $B", special)
        return converted

    monkeypatch.setattr(writer, "convert_tokenizer", joining_wrongly)
    with pytest.raises(RunError, match="puts a pair of texts together in another way"):
        exported(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
