"""What `finetune` settles or refuses before it compiles anything."""

import json
from unittest import mock

import pytest

from blankverse import UserError, api
from blankverse.checkpoint.metadata import RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.finetuning import run
from blankverse.finetuning.predictions import check_overrides
from blankverse.trainer.inputs import open_inputs
from blankverse.trainer.resume import read_resumed_metadata
from tests.finetuning.support import write_task
from tests.huggingface.support import publish

TASKS = ["classify", "regress", "tag", "qa", "text2text"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name in ("bert", "gpt2"):
        publish(folder / name, name)
    for task in TASKS:
        write_task(folder / task, task, (60, 10))
    return folder


@pytest.fixture
def plan(inputs, tmp_path):
    def plan(*overrides, model="bert", task="classify", batch_size=32):
        files = (inputs / task / name for name in ("train.jsonl", "dev.jsonl"))
        return api.plan_finetuning(inputs / model, task, *files, tmp_path, overrides, 3, batch_size)

    return plan


def begin(planned):
    """Leave the folder as a run does after its first step, but for the weights."""

    def train(objective):
        folder, found = RunFolder(objective.config.run.dir), open_inputs(objective, None)
        loader = found.loader
        folder.write_metadata(RunMetadata(objective.config, found.tokenizer, loader.source_keys, loader.mixture.origin))
        (folder.checkpoints / "1").mkdir(parents=True)
        return mock.Mock(stopped_by="a signal")

    with mock.patch.object(run.train, "train", train):
        planned.run(export=True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name",
    [
        *("scores.json", "predictions.jsonl", "finetune.json", "export/notes.txt"),
        *("config.yaml", "run.json", "tokenizer.json", "checkpoints/500/model.pt"),
    ],
)
def test_a_users_file_in_the_way_is_refused_and_kept(plan, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}\n')
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"--out.*{name.split('/')[0]}"):
        begin(plan())
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["scores.json", "predictions.jsonl", "finetune.json"])
def test_a_users_file_is_kept_in_a_runs_folder_too(plan, tmp_path, name):
    (tmp_path / "notes.txt").write_text("in no one's way")
    begin(plan())
    (tmp_path / name).write_text('{"mine": 1}\n')
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"--out.*{name}"):
        begin(plan())
    assert contents(tmp_path) == before


UNREAD = [
    *("data.block_rows=4", "data.open_blocks=64", "data.read_ahead_mib=8", "data.vocab_size=500", "eval.max_rows=8"),
    *("data.split=line", "data.sentences=lines", "data.text_field=text", "data.validation.dev.text_field=text"),
]
VOCABULARY_LOSS = ["train.z_loss=0.1", "model.loss_chunk=64"]


@pytest.mark.parametrize(
    ("model", "task", "context", "overrides"),
    [
        *(("gpt2", task, [], UNREAD) for task in TASKS),
        *(("gpt2", task, [], VOCABULARY_LOSS) for task in ("tag", "qa")),
        *(("bert", task, [], [*VOCABULARY_LOSS, "objective.lm_weight=0.1"]) for task in ("classify", "regress")),
        ("gpt2", "classify", ["objective.lm_weight=0"], VOCABULARY_LOSS),
        ("bert", "classify", [], ["objective.numbered=false"]),
    ],
)
def test_an_override_that_the_task_does_not_read_is_refused(plan, model, task, context, overrides):
    for override in overrides:
        with pytest.raises(UserError, match=f"^{override.partition('=')[0]} .*effect"):
            plan(*context, override, model=model, task=task)


@pytest.mark.parametrize("task", ["classify", "text2text"])
def test_a_decoder_takes_the_settings_of_its_vocabulary_loss(plan, task):
    config = plan(*VOCABULARY_LOSS, model="gpt2", task=task).objective.config
    assert (config.train.z_loss, config.model.loss_chunk) == (0.1, 64)


def test_a_launch_setting_is_only_for_a_dry_run(plan):
    planned = plan("launch.notice_seconds=7")
    assert planned.objective.config.launch.notice_seconds == 7
    with pytest.raises(UserError, match=r"^launch\.notice_seconds .*effect"):
        begin(planned)


@pytest.mark.parametrize("override", ["objective.lm_weight=0.1", "data.text_field=text"])
def test_scoring_refuses_what_it_does_not_read(plan, override):
    objective = plan("objective.lm_weight=0.1", model="gpt2").objective
    config = run.with_overrides(objective.config, [override])
    with pytest.raises(UserError, match=f"^{override.partition('=')[0]} .*effect"):
        check_overrides(type(objective).of(config), [override])


def test_null_leaves_a_setting_to_the_files(plan):
    assert plan("objective.labels=null").objective.settings.labels == ("no", "yes")
    assert plan("objective.unanswerable=null", task="qa").objective.settings.unanswerable is True


def test_only_the_users_settings_count_as_given(plan):
    """A given `checkpoint.best` is checked by a validation before the first step."""
    config = plan("run.seed=3").objective.config
    assert (config.given, config.checkpoint.best) == (["run.seed"], "validation_accuracy")


def test_a_run_resumes_with_its_batch_and_rate_on_any_number_of_devices(plan):
    with mock.patch("jax.device_count", return_value=8):
        begin(first := plan("optimizer.learning_rate=0.005"))
    with mock.patch("jax.device_count", return_value=1):
        again = plan().objective
    stored = read_resumed_metadata(again, [1]).config
    assert first.objective.config.train.batch_size == 8
    assert again.with_stored_settings(stored).config == first.objective.config


def test_another_batch_size_is_refused_on_resume(plan, tmp_path):
    begin(plan(batch_size=16))
    assert json.loads((tmp_path / "finetune.json").read_text()) == {"format_version": 1, "batch_size": 16}
    with pytest.raises(UserError, match=r"--batch-size.*16.*--out"):
        plan(batch_size=8)


def test_a_resumed_run_may_name_the_columns_that_it_read_and_no_others(plan):
    begin(plan())
    same = plan("objective.label=label", "objective.texts=[sentence1,sentence2]").objective
    record = read_resumed_metadata(same, [1])
    assert open_inputs(same, record).loader.source_keys == record.sources
    with pytest.raises(UserError, match="other text"):
        open_inputs(plan("objective.texts=[sentence2,sentence1]").objective, record)
