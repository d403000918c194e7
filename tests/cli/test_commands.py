import json

import jax
import numpy as np
import pytest

from blankverse.cli import app
from blankverse.cli.output import print_json
from blankverse.cli.preview import render
from blankverse.data_pipeline.tokenizers.trainer import train_tokenizer
from blankverse.objectives.host_half import View
from blankverse.trainer import train
from tests.support import TINY, cli, short_run, snapshot


@pytest.fixture
def settings(corpus, tmp_path):
    return [*TINY, *short_run(corpus, tmp_path / "run")]


def test_recipes_are_listed_with_descriptions():
    listed = {recipe["name"]: recipe["description"] for recipe in json.loads(cli("recipes", "--json").stdout)}
    assert {"gpt-tiny", "bert-tiny", "t5-tiny", "electra-tiny", "bench-causal", "bench-mlm", "bench-span"} <= set(
        listed
    )
    assert listed["bert-tiny"] in cli("recipes").stdout


@pytest.mark.parametrize(
    "command",
    [*(one.name or one.callback.__name__ for one in app.registered_commands), "tokenizer train", "tokenizer", ""],
)
def test_every_help_has_an_example(command):
    assert f"Example: blankverse {command}" in cli(*command.split(), "--help").stdout


def test_train_prints_plain_lines_and_json_keeps_standard_output_to_itself(settings, tmp_path):
    plain = cli("train", "gpt-tiny", *settings)
    assert (plain.exit_code, plain.stderr) == (0, "")
    assert "step 6/12  loss " in plain.stdout
    assert "\x1b" not in plain.stdout

    longer = cli("train", "gpt-tiny", *settings, "train.steps=13", "--json")
    assert json.loads(longer.stdout)["metrics"]["step"] == 13
    assert "Resuming" in longer.stderr
    exported = cli("export", tmp_path / "run", "--out", tmp_path / "out", "--step", 8, "--verify", "--json")
    assert json.loads(exported.stdout)["architecture"] == "GPT2LMHeadModel"


def test_preview_shows_the_batch_that_the_step_trains_on(settings, tmp_path, monkeypatch):
    shown = json.loads(cli("preview", "bert-tiny", *settings, "--step", 9, "--json").stdout)
    assert not (tmp_path / "run").exists()
    trained_on, update = {}, train.train_step

    def spy(steps, state, batch, step, *rest):
        trained_on[step] = {name: array.tolist() for name, array in jax.device_get(batch).items()}
        return update(steps, state, batch, step, *rest)

    monkeypatch.setattr(train, "train_step", spy)
    cli("train", "bert-tiny", *settings)
    assert shown == trained_on[9] != trained_on[8]
    assert json.loads(cli("preview", "bert-tiny", *settings, "--step", 9, "--json").stdout) == shown
    assert cli("preview", "bert-tiny", *settings, "objective.rate=0.5").exit_code == 0


@pytest.mark.parametrize(
    ("recipe", "sign"),
    [("gpt-tiny", "</s>"), ("bert-tiny", "[MASK]"), ("electra-tiny", "[CLS]"), ("t5-tiny", "<extra_id_0>")],
)
def test_preview_decodes_rows(recipe, sign, settings):
    shown = cli("preview", recipe, *settings, "--step", 1_000_000, "--rows", 8).stdout
    assert "Step 1000000, row 8 of 8" in shown
    assert " whale " in shown
    assert sign in shown
    assert "Held out, row 1" in cli("preview", recipe, *settings, "--step", 0).stdout


def test_a_preview_is_coloured_and_keeps_control_characters_from_the_terminal():
    tokenizer = train_tokenizer(["the ship"], 300, ["mask"])
    text = tokenizer.encode("é\x1b[2J\n")
    ids = np.array([tokenizer["bos"], *text, tokenizer["mask"], 0, 0])
    shown = render(View(ids, np.array([1] * (1 + len(text)) + [2, 0, 0]), ids == tokenizer["mask"]).runs(tokenizer))
    assert shown.plain == "<s>é\\x1b[2J\\n | [MASK] (+2 padding)"
    styles = {shown.plain[span.start : span.end]: span.style for span in shown.spans}
    assert (styles["<s>"], styles["[MASK]"]) == ("cyan", "black on yellow")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "train.steps"),
        ("data.files={folder}/missing.txt", "missing.txt"),
        ("data.files={folder}/empty.txt", "is empty"),
        ("data.files={folder}/bad.jsonl", "bad.jsonl, line 2"),
        ("data.tokenizer={folder}/empty.txt", "SentencePiece"),
        ("train.batch_size=6", "train.batch_size=6"),
        ("run.dir={folder}/empty.txt", "a file"),
        ("run.dir={folder}/project", "config.yaml"),
    ],
)
@pytest.mark.usefixtures("own_steps")
def test_a_mistake_gets_one_message_before_compiling_and_changes_nothing(
    override, message, settings, tmp_path, use_devices, monkeypatch
):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    (tmp_path / "project/checkpoints").mkdir(parents=True)
    (tmp_path / "project/config.yaml").write_text("mine")
    use_devices(4)
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    before = snapshot(tmp_path)
    settings = [one for one in settings if not ("vocab_size" in one and "tokenizer" in override)]
    result = cli("train", "bert-tiny", *settings, f"run.cache_dir={tmp_path}/cache", override.format(folder=tmp_path))
    assert result.exit_code == 2
    assert result.stderr.startswith("error: ")
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert snapshot(tmp_path) == before


def test_a_kernel_that_cannot_run_is_refused_before_the_run_folder_exists(settings, tmp_path):
    result = cli("train", "gpt-tiny", *settings, "model.attention=splash")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("error: model.attention=splash ")
    assert "TPU" in result.stderr and "model.attention=auto" in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_diverged_run_ends_with_one_message_and_status_one(settings):
    result = cli("train", "gpt-tiny", *settings, "optimizer.learning_rate=1e30")
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert "No checkpoint" in result.stderr


def test_what_is_not_finite_is_null_in_json(capsys):
    print_json({"loss": float("nan"), "norms": [float("inf"), 1.5], "note": "NaN"})
    assert capsys.readouterr().out == '{"loss": null, "norms": [null, 1.5], "note": "NaN"}\n'
