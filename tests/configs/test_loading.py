import os
import runpy
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from blankverse import Config, UserError, load_config
from blankverse.baselines.settings import BASELINES
from blankverse.configs.loader import list_recipes, to_yaml
from blankverse.configs.resume import check_resumable
from blankverse.configs.validation import flatten
from blankverse.objectives.registry import objectives

GOLDEN = Path(__file__).with_name("resolved_recipes.yaml")


def test_resolved_recipes_match_their_golden_dump():
    """So that a changed default shows in review. UPDATE_GOLDEN=1 rewrites the dump."""
    defaults = flatten(Config().model_dump(mode="json"))
    resolved = {"defaults": defaults}
    for name in list_recipes():
        settings = flatten(load_config(name).model_dump(mode="json"))
        resolved[name] = {key: value for key, value in settings.items() if value != defaults.get(key, ...)}
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(yaml.safe_dump(resolved, sort_keys=False))
    assert resolved == yaml.safe_load(GOLDEN.read_text())


def test_every_objective_has_a_tiny_recipe_and_a_paper_scale_one():
    tiny = {load_config(name).objective.name for name in list_recipes() if name.endswith("-tiny")}
    large = {config.objective.name for config in map(load_config, list_recipes()) if config.train.steps > 100_000}
    # These papers' runs were short, or had no steps at all.
    short = {
        load_config(name).objective.name for name in ("nplm-brown", "ngram-kneser-ney", "cbow-news", "skipgram-news")
    }
    assert tiny == large | short == {*objectives(), *BASELINES}


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_dumped_config_loads_back_the_same(recipe, tmp_path):
    config = load_config(recipe, ["checkpoint.keep=null"])
    (tmp_path / "dumped.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "dumped.yaml") == config


def test_files_extend_files_and_recipes_and_overrides_come_last(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: bert-tiny\nmodel: {layers: 5}\ntrain.steps: 7\nlog:\n")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/job.yaml").write_text("extends: ../base.yaml\nmodel:\n  width: 64\n  norm: rms\n")
    config = load_config(tmp_path / "mine/job.yaml", ["train.steps=1e5", "objective.rate=0.3"])
    assert (config.model.layers, config.model.width, config.train.steps) == (5, 64, 100_000)
    assert (config.model.norm, config.model.norm_position) == ("rms", "post")
    assert (config.objective.rate, config.objective.mask_share, config.run.dir) == (0.3, 0.8, "runs/job")


def test_another_objective_does_not_inherit_the_recipes_settings():
    assert "generator_size" not in load_config("electra-tiny", ["objective.name=mlm"]).objective.model_dump()


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("*.txt", ("*.txt",)),
        ("[a.txt, 010]", ("a.txt", "010")),
        ("[ab]*.txt", ("[ab]*.txt",)),
        ("a=b, c", ("a=b, c",)),
        ("null", None),
    ],
)
def test_data_files_takes_a_glob_or_a_list(text, files):
    assert load_config("gpt-tiny", [f"data.files={text}"]).data.files == files


@given(st.text(min_size=1).filter(lambda text: text != "null" and "://" not in text))
def test_text_stays_text(text):
    assert load_config("gpt-tiny", [f"run.dir={text}"]).run.dir == text


@given(
    st.sampled_from(sorted(flatten(load_config("t5-tiny").model_dump()))),
    st.text(max_size=6) | st.sampled_from(["0", "-1", "nan", "inf", "[]", "{}", "[1]", "{a: 1}", "null", "1.5"]),
)
def test_any_override_gives_a_config_or_a_user_error(key, value):
    try:
        assert isinstance(load_config("t5-tiny", [f"{key}={value}"]), Config)
    except UserError as error:
        assert key.partition(".")[0] in str(error)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "train.steps"),
        ("trian.steps=5", "trian.steps.*train.steps"),
        ("learning_rate=1", "optimizer.learning_rate"),
        ("optimizer.lr=1", "optimizer.lr.*beta1, "),
        ("objective.rat=0.2", "objective.rate"),
        ("objective.name=mln", r"mlm\?"),
        ("objective.name=no.such:Class", "import no.such:Class"),
        ("objective.name=json:loads", "json:loads"),
        ("objective.name=causal", "model.stack=decoder"),
        ("objective.mask_share=0.95", "mask_share"),
        ("train.steps=many", "train.steps=many:.*integer"),
        ("train.steps=0", "train.steps=0:.* 0"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate.*finite"),
        ("train=3", "train .*group"),
        ("train.steps", "KEY=VALUE"),
        ("train.microbatches=5", "train.microbatches=5.*train.batch_size="),
        ("model.heads=5", "model.heads=5.*model.width=128"),
        ("model.kv_heads=3", "model.kv_heads=3.*model.heads="),
        ("model.preset=bret", r"bert\?"),
        ("model.remat=some", "none.*products.*attention.*full"),
        ("model.max_positions=8", "data.seq_len=.*model.max_positions=8"),
        ("mesh.fsdp=0", "mesh.fsdp.* 1"),
        ("data.files=", "data.files.*no file"),
        ("data.encoding=klingon", "data.encoding=klingon"),
        ("data.sources.web.wieght=2", "data.sources.web.weight"),
        ("data.sources.web.weight=2", "data.sources.web.files"),
        ("data.sources.web=a.txt", "data.sources.web .*group"),
        ("data.sources={a b: {files: a}}", "data.sources.*'a b'"),
        ("data={files: a, sources: {b: {files: b}}}", "data.files.*data.sources"),
        ("data={sources: {a: {files: a}}, validation: {a: {files: b}}}", "validation set"),
        ("data={sources: {a: {files: a}}, stages: {9: {a: 0}}}", "data.stages.9"),
        ("data.stages.9.web=1", "data.stages.9.web"),
        ("data.stages.0.web=1", "data.stages.0=0:.* 0"),
        ("optimizer.schedule=cooldown", "run.branch_from"),
        ("run.dir=az://bucket/run", "run.dir=az://bucket/run:"),
        ("run.cache_dir=gs://bucket/cache", "run.cache_dir.*URL"),
        ("launch.sbatch=--time=1", r"'launch.sbatch=\[--time=1\]'"),
        ("checkpoint.best=loss", "checkpoint.best=loss"),
        ("cluster.hosts=2", "cluster.coordinator.*cluster.hosts"),
        ("cluster={coordinator: 'a:1', hosts: 2, host: 2}", "cluster.hosts=2"),
    ],
)
def test_a_mistake_is_named_with_a_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_config("bert-tiny", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  steps: 1\n steps: 2\n", "job.yaml, line 3:.*YAML"),
        (b"train: {steps: 1}\nlog: {}\ntrain: {steps: 2}\n", "job.yaml, line 3:.*train .*twice"),
        (b"train: {steps: 1}\ntrain.steps: 2", "job.yaml: train.steps .*twice"),
        (b"extends: job.yaml", "extends itself"),
        (b"extends: bert-tiyn", "bert-tiny"),
        (b"extends: gone.yaml", "gone.yaml"),
        (b"- a list", "job.yaml.*settings"),
        (b"# caf\xe9\nrun: {}", "job.yaml.*UTF-8"),
        (b"run: !!python/object/apply:os.getcwd []", "job.yaml.*YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_line(content, message, tmp_path):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "job.yaml")


def test_a_dotted_null_in_a_file_counts_and_an_empty_section_does_not(tmp_path):
    (tmp_path / "job.yaml").write_text("extends: bert-tiny\ncheckpoint.keep: null\ntrain:\n")
    config = load_config(tmp_path / "job.yaml")
    assert (config.checkpoint.keep, config.train.steps) == (None, 1000)


def test_resuming_shows_every_setting_that_would_alter_the_run():
    saved = load_config("bert-tiny", ["train.steps=100"])
    free = ["mesh.fsdp=2", "model.remat=full", "train.microbatches=2", "log.every=3", "checkpoint.keep=1", "run.dir=x"]
    check_resumable(saved, load_config("bert-tiny", [*free, "train.steps=101"]), 50)
    altering = ["train.steps=99", "run.seed=1", "objective.rate=0.2", "model.attention_dropout=0.1"]
    with pytest.raises(UserError) as error:
        check_resumable(saved, load_config("bert-tiny", [*free, *altering]), 50)
    assert str(error.value).splitlines()[1:-1] == [
        "  run.seed: 0 -> 1",
        "  model.attention_dropout: 0.0 -> 0.1",
        "  objective.rate: 0.15 -> 0.2",
        "  train.steps: 100 -> 99",
    ]


def test_sources_inherit_how_files_are_read_and_null_removes_one():
    mixture = ["data.sources={b: {files: b, split: line}, a: {files: a, holdout: 0}, c: {files: c}}"]
    data = load_config("bert-tiny", [*mixture, "data.split=paragraph", "data.sources.c=null"]).data
    described = [(name, one.split, one.holdout) for name, one in data.training_sources().items()]
    assert described == [("a", "paragraph", 0), ("b", "line", 0.005)]


def test_resuming_may_change_the_stages_to_come_but_not_those_that_have_begun():
    mixture = ["data.sources={a: {files: a}, b: {files: b}}", "data.stages={50: {a: 2}, 51: {a: 3}}"]
    saved = load_config("bert-tiny", mixture)
    free = ["data.stages.51=null", "data.stages.70.b=0", "data.sources.a.files=moved", "data.validation.v.files=v"]
    check_resumable(saved, load_config("bert-tiny", [*mixture, *free]), 50)
    for change in ("data.stages.50.a=9", "data.sources.b.weight=9"):
        with pytest.raises(UserError, match=r"(?s)data\.stages\.50.*a\.weight" if "50" in change else "b.weight"):
            check_resumable(saved, load_config("bert-tiny", [*mixture, change]), 50)


def test_the_page_of_settings_is_current():
    docs = Path(__file__).parents[2] / "docs"
    page = runpy.run_path(str(docs / "write_settings.py"))["format_page"]()
    assert page == (docs / "settings.md").read_text("utf-8"), "run `make docs`"
