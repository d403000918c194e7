"""The example objectives in the manual learn and export."""

import math
import sys

import pytest

import blankverse
from tests.guides.support import read_example

pytestmark = pytest.mark.slow


@pytest.fixture
def train_and_export(job, tmp_path, monkeypatch):
    def run(module, *overrides):
        code = read_example("extending.md", f"{module}.py")
        assert code.count("\n") < 60
        (tmp_path / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, module, raising=False)
        try:
            config = job(*overrides, "train.steps=60", "checkpoint.every=null", objective=f"{module}:Host")
            result = blankverse.train(config)
            return result, blankverse.export(result.run_dir, tmp_path / "out", verify=True)
        finally:
            sys.modules.pop(module, None)

    return run


def test_the_example_with_a_binary_head_learns_and_exports(train_and_export):
    result, exported = train_and_export("my_objective", "objective.rate=0.2")
    guessing = -(0.2 * math.log(0.2) + 0.8 * math.log(0.8))
    assert result.metrics["validation_spotting_loss"] < guessing / 2
    assert exported.architecture == "ElectraForPreTraining"


def test_the_example_with_a_vocabulary_head_learns_and_exports(train_and_export):
    result, exported = train_and_export("all_tokens", "objective.rate=0.2")
    guessing = math.log(len(blankverse.load(result.run_dir).tokenizer))
    assert result.metrics["validation_all_tokens_loss"] < guessing / 2
    assert result.metrics["validation_all_tokens_accuracy"] > 0.5
    assert exported.architecture == "BertForMaskedLM"
