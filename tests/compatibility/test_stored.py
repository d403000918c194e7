"""What each release stored must still resume, with the same batches and losses, and export the same model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.data_pipeline.rows import NO_TOKEN, RowShape
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.models.context import Context
from blankverse.objectives import kit
from blankverse.objectives.registry import Objective
from blankverse.trainer.inputs import open_outside_training
from blankverse.trainer.resume import branch_point
from tests.compatibility.write_fixtures import IDS, JOB, SAVED_STEP
from tests.data_pipeline.support import RawMaker
from tests.support import cli, read_metrics

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    # Dropout's random numbers may change between releases. This file has what that release gave with dropout off.
    if (path := Path("losses_without_dropout.json")).exists():
        request.getfixturevalue("own_steps")
        monkeypatch.setattr(Context, "dropout", lambda self, x, *_: x)
        expected["losses"] = json.loads(path.read_text())
    return expected


def test_a_stored_run_goes_on_as_it_would_have(expected):
    assert f"from step {SAVED_STEP}" in cli("train", "run/config.yaml").stdout
    assert [line["loss"] for line in read_metrics("run")] == pytest.approx(expected["losses"], rel=1e-4)


def test_a_stored_run_is_shown_traced_and_rolled_back(expected):
    assert json.loads(cli("status", "run", "--json").stdout)["checkpoint"] == SAVED_STEP
    assert ".bin, document" in cli("preview", "run/config.yaml").stdout
    later = cli("preview", "run/config.yaml", "--step", SAVED_STEP + 3, "--json").stdout
    assert cli("rollback", "run", "--step", SAVED_STEP, "--skip-batches", 2).exit_code == 0
    assert cli("preview", "run/config.yaml", "--step", SAVED_STEP + 1, "--json").stdout == later
    assert f"from step {SAVED_STEP}" in cli("train", "run/config.yaml").stdout


@pytest.fixture
def large_sources(monkeypatch):
    """A run that chose its order now would shuffle even the tiny stored corpus in blocks."""
    monkeypatch.setattr(RowOrder, "choose", lambda *_: RowOrder(4, 16))


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        (["run/config.yaml"], "run"),
        (JOB, "run"),
        (["run/config.yaml", "run.dir=branch", "run.branch_from=run"], "branch"),
    ],
    ids=["stored config", "original command", "branch"],
)
def test_a_stored_run_keeps_its_order_however_large_its_source(expected, large_sources, command, folder):
    if command is JOB:
        command = [*JOB, f"model.dropout={blankverse.load_config('run/config.yaml').model.dropout}"]
    assert cli("train", *command).exit_code == 0
    losses = [line["loss"] for line in read_metrics(folder) if line["step"] > SAVED_STEP]
    assert losses == pytest.approx(expected["losses"][SAVED_STEP:], rel=1e-4)
    for written in ("run.json", "checkpoints/6/record/data.json"):
        stored = json.loads(Path(folder, written).read_text())
        assert stored["format_version"] == 2
        assert all(order == {"block_rows": 1, "lanes": 1} for order in stored["origin"]["orders"].values())


@pytest.mark.parametrize(
    "change",
    [
        ["run.dir=branch", "run.branch_from=run", "data.seq_len=11", "train.steps=999"],
        [f"phases=[{{steps: {SAVED_STEP}}}, {{steps: 999, data: {{seq_len: 11}}}}]"],
    ],
    ids=["branch", "phase"],
)
def test_a_stored_cursor_finishes_its_epoch_at_another_length(expected, change):
    def read(overrides, first_step):
        """Return the tokens of the rows from a step on, to the end of the first epoch."""
        inputs = open_outside_training(Objective.of(blankverse.load_config("run/config.yaml", overrides)))[1]
        loader = inputs.at(first_step).loader
        loader._maker = RawMaker(inputs.at(first_step).host.row_shape)
        rows = loader.progress[""].cursor_at(1) - loader.mixture.cursors_after(first_step - 1)[""]
        tokens = np.concatenate([loader.batch(first_step + at).arrays["tokens"] for at in range(rows // 4 + 1)])[:rows]
        return sorted(tokens[tokens != NO_TOKEN].tolist()), tokens.shape[1]

    (unread, width), (reshaped, new_width) = read([], SAVED_STEP + 1), read(change, SAVED_STEP + 1)
    assert (width, new_width) == (14, 9) and len(unread) > 100
    assert reshaped == unread


def test_a_record_of_version_1_has_the_full_shuffle_for_the_sources_that_its_branch_dropped_too():
    path = Path(__file__).with_name("0.1.0") / "run/run.json"
    stored = json.loads(path.read_text())
    stored["origin"] |= {"step": 2, "rows": 8, "cursors": {"dropped:99": 8}}
    record = RunMetadata.from_json(stored, path)
    point, key = branch_point(record, 3), stored["sources"][""]
    assert (point.cursors, set(point.legacy_sources)) == ({"dropped:99": 8, key: 4}, {"dropped:99", key})
    assert point.shapes == [(RowShape(14, gap=2), point.cursors)]
    assert RunMetadata.from_json(json.loads(json.dumps(record.to_json())), path).origin == record.origin


def test_a_stored_run_exports_the_model_that_it_held(expected):
    model = transformers.AutoModelForMaskedLM.from_pretrained(blankverse.export("run", "out").out)
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.tensor(IDS)).logits[0, :, :4], expected["logits"], atol=1e-5)


@pytest.mark.parametrize("name", ["run/run.json", "store/token_store.json"])
def test_what_a_later_release_stored_is_refused_by_name(expected, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format_version": 99}))
    message = cli("train", "run/config.yaml").stderr
    assert name.partition("/")[0] in message and "newer blankverse" in message


def test_the_manual_lists_every_public_name():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    assert RELEASES and not [name for name in (*blankverse.__all__, *kit.__all__) if f"`{name}`" not in page]
