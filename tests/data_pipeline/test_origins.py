"""Tracing rows to their files and documents. Each document's text says where it is."""

import json
import random
import re

import numpy as np
import pytest

import blankverse
from blankverse.data_pipeline import preparation
from blankverse.objectives.causal.device import scored_positions
from blankverse.objectives.device_half import tokens_of
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import open_inputs
from tests.support import cli, read_metrics, tiny_config


@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_each_row_is_traced_to_the_records_whose_words_it_has(objective, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "PART_CHARACTERS", 3000)
    rng = random.Random(0)
    for file in "abc":
        texts = [" ".join([f"{file}{line}"] * rng.choice([0, 2, 5, 9, 70])) for line in range(1, 41)]
        lines = [json.dumps({"text": text}) if rng.random() < 0.9 else "{" for text in texts]
        (tmp_path / f"{file}.jsonl").write_text("\n".join(['{"text": "z0"}', *lines]))
    sources = [f"data.sources.one.files={tmp_path}/a.jsonl", f"data.sources.two.files={tmp_path}/[bc].jsonl"]
    settings = ["data.kind=words", "data.skip_bad=true", "phases=[{steps: 3}, {steps: 9, data: {seq_len: 64}}]"]
    corruption = ["objective.rate=0.001", "objective.format=full-sentences"] if objective == "mlm" else []
    inputs = open_inputs(Objective.of(tiny_config(objective, *sources, *settings, *corruption)).for_training(), None)
    for step in range(1, 13):
        loader = inputs.at(step).loader
        for ids, origins in zip(loader.batch(step).arrays["inputs"], loader.find_documents(step), strict=True):
            words = re.findall(r"\b[abcz]\d+", inputs.tokenizer.render(ids))
            traced = ["z0" if number == 1 else f"{file[-7]}{number - 1}" for file, number in origins]
            # One token differs: a causal row is shifted by one, and an MLM row has one corrupted.
            assert sum(word not in traced for word in words) <= 1 and len(set(traced) - set(words)) <= 1


def test_preview_names_the_file_and_gives_each_rows_loss_under_a_checkpoint(run):
    (corpus,) = blankverse.load_config(run / "config.yaml").data.files
    command = ["preview", run / "config.yaml", "--step", 9, "--checkpoint", 8]
    result = cli(*command, "--documents", "--json")
    assert result.exit_code == 0, result.stderr
    batch = json.loads(result.stdout)
    assert {origin["file"] for row in batch.pop("row_documents") for origin in row} == {str(corpus)}
    batch = {name: np.array(value) for name, value in batch.items()}
    scored = np.asarray(scored_positions(batch))
    logits = np.asarray(blankverse.load(run, step=8).logits(tokens_of(batch)), float)
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, batch["targets"][..., None], 2)[..., 0]
    np.testing.assert_allclose(batch["row_losses"], losses.mean(axis=1, where=scored), atol=1e-4)
    mean = np.average(batch["row_losses"], weights=scored.sum(axis=1))
    assert mean == pytest.approx(read_metrics(run)[8]["loss"], abs=1e-4)
    shown = cli(*command).stdout
    assert re.search(rf"Step 9, row {batch['row_losses'].argmax() + 1} of 8.*\n +file +{corpus}, document", shown)
    assert cli("preview", run / "config.yaml", "--checkpoint", 7).exit_code == 2
