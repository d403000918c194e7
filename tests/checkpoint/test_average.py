"""Exporting an average of checkpoints or models, and the exponential moving average."""

import functools
import json
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import blankverse
from blankverse import UserError
from blankverse.checkpoint.manager import CheckpointManager
from blankverse.checkpoint.metadata import BestStep, RunMetadata
from blankverse.checkpoint.run_folder import RunFolder
from blankverse.configs.schema import CheckpointConfig, ObjectiveConfig
from blankverse.models.parameters import AbstractModel
from blankverse.objectives.registry import Objective
from tests.huggingface.support import json_tokenizer
from tests.support import cli, random_params, tiny_config, truncate, word_tokenizer

export_unverified = functools.partial(blankverse.export, verify=False)


def save_run(folder, *overrides, objective="causal", steps=(1,), tokenizer=None, ema_count=None, best=None, labels=()):
    """A run whose checkpoints hold random weights. Its EMA at step n has the weights of step n + 100."""
    config = tiny_config(objective, *overrides)
    if labels:
        config = config.model_copy(update={"objective": ObjectiveConfig(name="classify", labels=labels)})
    built = Objective.of(config)
    tokenizer = (tokenizer or json_tokenizer("byte-level")).with_special(built.special_tokens)
    model = AbstractModel(built.device_half(len(tokenizer)))
    manager = CheckpointManager(RunFolder(folder), CheckpointConfig(keep=None))
    metadata = RunMetadata(built.config, tokenizer, {}, best=best and BestStep(best, 0.0, ""))
    RunFolder(folder).write_metadata(metadata)
    for step in steps:
        trees = {"params": random_params(model, step) | model.values_from(tokenizer)}
        if ema_count is not None:
            ema = {name: value for name, value in random_params(model, step + 100).items() if name in model.trainable}
            trees["ema"] = ema | {"count": jax.device_put(np.int32(ema_count))}
        manager.save(step, trees, metadata)
    manager.close()
    return folder


def read_tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.fixture
def assert_is_mean(tmp_path):
    """Compares an export with NumPy's mean, in float64, of each (model, step) exported alone."""

    def check(out, *members, **options):
        alone = [
            read_tensors(blankverse.export(model, tmp_path / "alone", step=step, overwrite=True, **options).out)
            for model, step in members
        ]
        averaged = read_tensors(out)
        assert averaged and averaged.keys() == alone[0].keys()
        for name, value in averaged.items():
            expected = np.mean([tensors[name] for tensors in alone], axis=0, dtype=np.float64)
            np.testing.assert_allclose(value, expected, rtol=3e-7, atol=1e-7, err_msg=name)

    return functools.partial(check, verify=False)


@pytest.fixture
def assert_refused(tmp_path):
    def check(model, pattern, **options):
        with pytest.raises(UserError, match=pattern):
            export_unverified(model, tmp_path / "refused", **options)
        assert not list(tmp_path.glob("*refused*"))

    return check


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("base"), steps=(1, 2, 3), ema_count=1)


def test_the_last_checkpoints_are_averaged_verified_and_described(run, tmp_path, assert_is_mean):
    result = json.loads(cli("export", run, "--out", tmp_path / "out", "--average", 3, "--json").stdout)

    assert_is_mean(tmp_path / "out", (run, 4), (run, 8), (run, 12))
    assert result["averaged"] == [{"model": str(run), "step": step} for step in (4, 8, 12)]
    assert (result["step"], result["ema"], result["not_verified"]) == (12, False, [])
    assert result["logit_difference"] < 1e-4
    card = (tmp_path / "out/README.md").read_text()
    assert all(f"- step {step} of this run" in card for step in (4, 8, 12))
    assert "loss" not in card and tmp_path.name not in card


@pytest.mark.parametrize(
    ("model", "options", "steps"),
    [
        ("", ["--average", 2], [2, 3]),
        ("", ["--average", 2, "--step", 2], [1, 2]),
        ("checkpoints/2", ["--average", 2], [1, 2]),
        ("", ["--average", "3,1"], [1, 3]),
        ("", ["--average", 1, "--average", 2], [1, 2]),
    ],
)
def test_steps_are_selected_by_count_or_by_name(model, options, steps, base, tmp_path, assert_is_mean):
    printed = cli("export", base / model, "--out", tmp_path / "out", "--no-verify", *options).stdout
    assert f"steps {steps[0]}, {steps[1]}" in printed
    assert_is_mean(tmp_path / "out", *((base, step) for step in steps))


def test_a_run_is_averaged_with_runs_checkpoints_and_hugging_face_folders(base, tmp_path, assert_is_mean):
    other = save_run(tmp_path / "lr=1,2", steps=(4, 5, 6), best=5)
    folder = export_unverified(other, tmp_path / "hf", step=6, dtype="bfloat16").out
    widened = export_unverified(folder, tmp_path / "widened").out
    options = ["--average", "1,2", "--average", other, "--average", other / "checkpoints/4", "--average", folder]
    result = cli("export", base, "--out", tmp_path / "out", "--no-verify", "--json", *options)

    assert [member["step"] for member in json.loads(result.stdout)["averaged"]] == [1, 2, 5, 4, None]
    assert_is_mean(tmp_path / "out", (base, 1), (base, 2), (other, 5), (other, 4), (widened, None))
    assert result.stderr.count("warning:") == 1 and str(folder) in result.stderr  # Its origin is unknown.
    card = (tmp_path / "out/README.md").read_text()
    assert "- step 5 of another run" in card and tmp_path.name not in card
    with pytest.raises(UserError, match="--out"):
        export_unverified(base, folder, average=[folder], overwrite=True)


def test_an_export_is_verified_as_an_average_and_not_against_itself(run, tmp_path, assert_is_mean):
    folder = export_unverified(run, tmp_path / "hf", step=4).out
    result = blankverse.export(folder, tmp_path / "out", average=run, verify=True)
    assert (result.step, len(result.verified)) == (None, 1)
    assert_is_mean(result.out, (run, 4), (run, 12))


@pytest.mark.parametrize(
    ("objective", "part"),
    [
        ("mtp", None),
        ("disentangled rtd", "generator"),
        *(pytest.param(one, None, marks=pytest.mark.wide) for one in ("disentangled rtd", "nsp", "span", "elmo")),
    ],
)
def test_extra_heads_parts_and_other_stacks_are_averaged(objective, part, tmp_path, assert_is_mean):
    run = save_run(tmp_path / "run", objective=objective, steps=(1, 2))
    result = export_unverified(run, tmp_path / "out", average=2, part=part)
    assert (len(result.averaged), result.extra_heads_file is not None) == (2, objective == "mtp")
    assert_is_mean(result.out, (run, 1), (run, 2), part=part)


@pytest.mark.wide
def test_a_folder_may_lack_only_what_the_export_does_not_need(tmp_path, assert_is_mean, assert_refused):
    run = save_run(tmp_path / "run", objective="rtd", steps=(1, 2))
    folder = export_unverified(run, tmp_path / "hf", step=1).out
    assert_is_mean(export_unverified(run, tmp_path / "out", average=[folder]).out, (run, 1), (run, 2))
    assert_refused(run, "--average.*generator", average=[folder], part="generator")
    assert_refused(save_run(tmp_path / "offset", objective="disentangled rtd"), "--average.*offsets", average=[folder])


def test_a_context_extension_takes_the_latest_settings(tmp_path, assert_is_mean, caplog):
    run = save_run(tmp_path / "run", "model.preset=llama")
    save_run(run, "model.preset=llama", "model.rope_theta=50000", "data.seq_len=64", steps=[2])
    out = export_unverified(run, tmp_path / "out", average=[2, 1]).out

    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (5e4, 64)
    assert "model.max_positions=64, model.rope_theta=50000" in caplog.text
    assert_is_mean(out, (run, 1), (run, 2))


def test_the_ema_is_exported_alone_or_averaged(base, tmp_path, assert_is_mean):
    same_as_ema = save_run(tmp_path / "same", steps=(102, 103))
    result = json.loads(cli("export", base, "--out", tmp_path / "out", "--ema", "--json").stdout)
    assert (result["ema"], result["averaged"], result["dropped"], result["not_verified"]) == (True, [], [], [])
    assert "EMA" in (tmp_path / "out/README.md").read_text()
    assert_is_mean(tmp_path / "out", (same_as_ema, 103))

    both = export_unverified(base, tmp_path / "both", ema=True, average=2)
    assert both.ema and len(both.averaged) == 2
    assert_is_mean(both.out, (same_as_ema, 102), (same_as_ema, 103))


@pytest.mark.wide
def test_the_ema_keeps_model_state_that_is_not_trained(tmp_path, assert_is_mean):
    result = export_unverified(save_run(tmp_path / "run", objective="elmo", ema_count=1), tmp_path / "out", ema=True)
    assert result.ema and "backbone.embeddings.spellings" in read_tensors(result.out)
    assert_is_mean(result.out, (save_run(tmp_path / "same", objective="elmo", steps=[101]), 101))


def test_a_model_with_no_ema_is_refused(base, run, tmp_path, assert_refused):
    assert_refused(run, r"--ema.*train\.ema_decay", ema=True)
    assert_refused(base, r"--ema.*train\.ema_decay", ema=True, average=[run])
    assert_refused(save_run(tmp_path / "unstarted", ema_count=0), r"--ema.*train\.ema_decay", ema=True)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"average": 4}, r"--average 4.*1, 2, 3.*checkpoint\.keep"),
        ({"average": 3, "step": 2}, r"--average 3.*1, 2\..*checkpoint\.keep"),
        ({"average": 2, "step": 5}, "step 5.*1, 2, 3"),
        ({"average": [1, 5]}, "--average.*step 5.*1, 2, 3"),
        ({"average": [1, 2, 1]}, "--average.*step 1"),
        ({"average": [1, 2], "step": 2}, "--step"),
        *(({"average": nothing}, "--average") for nothing in (0, -1, [], "", True, 2.5, [1, None])),
    ],
)
def test_a_bad_selection_is_refused(options, pattern, base, assert_refused):
    assert_refused(base, pattern, **options)


def test_a_model_is_not_counted_twice_and_a_count_takes_no_other_model(base, tmp_path, assert_refused):
    (tmp_path / "link").symlink_to(base)
    assert_refused(base, "--average.*step 3", average=[tmp_path / "link"])
    assert_refused(export_unverified(base, tmp_path / "hf").out, "--average.*run", average=2)
    result = cli("export", base, "--out", tmp_path / "out", "--average", 2, "--average", tmp_path / "hf")
    assert result.exit_code == 2 and "--average 2" in result.stderr


@pytest.mark.parametrize("damage", ["weights", "metadata", "ema"])
def test_a_corrupt_checkpoint_is_never_replaced_by_another(damage, base, tmp_path, assert_refused):
    run = shutil.copytree(base, tmp_path / "run")
    if damage == "weights":
        truncate(run / "checkpoints/3")
    elif damage == "metadata":
        (run / "checkpoints/3/record/data.json").write_text("{")
    else:
        largest = max((run / "checkpoints/3/ema").glob("**/d/*"), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])
    assert_refused(run, "step 3.*corrupt", average=2, ema=damage == "ema")
    assert_refused(base, "step 3.*corrupt", average=[run], ema=damage == "ema")


@pytest.mark.parametrize(
    ("setting", "options", "pattern"),
    [
        ("model.heads=2", {}, r"model\.heads=2"),
        ("data.seq_len=64", {}, r"model\.max_positions=64"),  # The table of positions has another shape.
        ("objective.name=mtp", {}, "extra_heads"),
        ("run.seed=0", {"tokenizer": word_tokenizer()}, "tokenizer"),
        ("model.min_vocab_size=720", {}, r"model\.min_vocab_size"),
        ("run.seed=1", {}, r"run\.seed=1.*run\.seed=0"),
    ],
)
def test_models_that_differ_are_refused(setting, options, pattern, base, tmp_path, assert_refused):
    assert_refused(base, f"--average.*{pattern}", average=[save_run(tmp_path / "other", setting, **options)])


@pytest.mark.wide
def test_fine_tuned_models_with_the_same_labels_are_averaged(tmp_path, assert_is_mean):
    first, second = (save_run(tmp_path / str(n), objective="mlm", labels=["no", "yes"], steps=[n]) for n in (1, 2))
    result = export_unverified(first, tmp_path / "out", average=[export_unverified(second, tmp_path / "hf").out])
    assert result.architecture == "BertForSequenceClassification"
    assert_is_mean(result.out, (first, 1), (second, 2))


@pytest.mark.wide
def test_heads_of_one_shape_and_another_meaning_are_refused(tmp_path, assert_refused):
    first, second = (
        save_run(tmp_path / labels[0], objective="mlm", labels=labels) for labels in (["no", "yes"], ["yes", "no"])
    )
    assert_refused(first, "--average.*labels", average=[second])
    nsp, sop = (save_run(tmp_path / name, objective=name) for name in ("nsp", "sop"))
    assert_refused(nsp, "--average.*pair_head", average=[sop])


def test_runs_are_traced_to_their_first_weights_through_init_from(base, tmp_path, assert_refused, caplog):
    def continued(name, parent, seed):
        return save_run(tmp_path / name, f"model.init_from={parent}", f"run.seed={seed}")

    child, sibling = continued("child", base, 1), continued("sibling", base / "checkpoints/1", 2)
    assert len(export_unverified(child, tmp_path / "out", average=[sibling, base]).averaged) == 3
    assert not caplog.records
    stranger = continued("stranger", save_run(tmp_path / "unrelated", "run.seed=7"), 1)
    assert_refused(child, r"run\.seed=7.*run\.seed=0", average=[stranger])


def test_ngram_counts_are_not_averaged(corpus, tmp_path, assert_refused):
    config = blankverse.load_config("ngram-tiny", [f"data.files={corpus}", f"run.dir={tmp_path}/run"])
    assert_refused(blankverse.train(config).run_dir, "--average.*ngram", average=2)
    assert_refused(tmp_path / "run", "--ema", ema=True)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_checkpoints(tmp_path):
    run = save_run(tmp_path / "run", "model.width=256", "model.layers=8", steps=range(1, 7))
    export_unverified(run, tmp_path / "warm", average=2)
    tracemalloc.start()
    try:
        export_unverified(run, tmp_path / "out", average=6, shard_size="1MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "warm/model.safetensors").stat().st_size > 25e6
    assert 1e6 < peak < 6e6
