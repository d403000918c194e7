"""Reading `phases`: their lengths, their settings, their schedules, and what may change on resume."""

import math
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse import Config, UserError, load_config
from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.loader import to_yaml
from blankverse.configs.resume import check_branchable, check_resumable, with_stored_defaults
from blankverse.data_pipeline.sampling.mixture import BranchPoint
from blankverse.objectives.registry import Objective
from blankverse.trainer.schedule import LearningRateSchedule

EXAMPLE = """
extends: modernbert-tiny
objective: {rate: 0.4}
phases:
  - {steps: 600}
  - {tokens: 2e6, objective: {rate: 0.1}, data: {seq_len: 512}, train: {batch_size: 4}, model: {rope_theta: 50000}}
"""
MIXTURE = "data.sources={a: {files: a}, b: {files: b}}"


@pytest.fixture
def example(tmp_path):
    (path := tmp_path / "example.yaml").write_text(EXAMPLE)
    return lambda *overrides: load_config(path, overrides)


def phases_of(config):
    return Objective.of(config).timeline.phases


def spans(config):
    return [(phase.first_step, phase.last_step) for phase in phases_of(config)]


def test_a_phase_has_its_length_and_its_settings_hold_from_then_on(example):
    config = example("phases.3.steps=23", "phases.3.model.dropout=0.1")
    assert (config.train.steps, spans(config)) == (1600, [(1, 600), (601, 1577), (1578, 1600)])
    settings = [
        (one.config.objective.rate, one.config.data.seq_len, one.config.model.rope_theta, one.config.model.dropout)
        for one in Objective.of(config).phases
    ]
    assert settings == [(0.4, 64, 10000, 0), (0.1, 512, 50000, 0), (0.1, 512, 50000, 0.1)]


def test_a_stored_config_loads_back_and_takes_another_phase(example, tmp_path):
    (path := tmp_path / "stored.yaml").write_text(to_yaml(config := example()))
    assert load_config(path) == config
    path.write_text(path.read_text() + "- {steps: 3, optimizer.schedule: cooldown}\n")
    assert spans(load_config(path))[-1] == (1578, 1580)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.steps=2000"], [(1, 600), (601, 2000)]),
        (["train.steps=20"], [(1, 20)]),
        ([f"train.tokens={600 * 32 * 64 + 2049}"], [(1, 600), (601, 602)]),
        (["phases=null"], [(1, 900)]),
        (["phases=null", "train.tokens=1e5"], [(1, 49)]),
        (["phases=[{steps: 5}, {objective.rate: 0.2}]"], [(1, 5), (6, 900)]),
        (["phases.2.steps=7"], [(1, 600), (601, 607)]),
        (["phases=[{steps: 5}, {steps: 6}]", "phases.1.steps=7"], [(1, 7), (8, 13)]),
        (["train.batch_size=16"], [(1, 600), (601, 1577)]),
    ],
)
def test_the_length_that_was_set_last_decides(example, overrides, expected):
    assert spans(example(*overrides)) == expected


def test_stages_and_a_scheduled_weight_are_phases():
    weight = ["objective.final_weight=0.1", "objective.weight_until=0.5", "train.steps=100"]
    listed = "phases=[{steps: 70}, {data.sources.a.weight: 7, data.seq_len: 16}]"
    objective = Objective.of(
        load_config("mtp-tiny", [MIXTURE, "data.stages={21: {a: 0}, 11: {b: 2}}", *weight, listed])
    )
    found = [
        (phase.first_step, *(source.weight for source in phase.config.data.sources.values()), own.settings.weight)
        for phase, own in zip(objective.timeline.phases, objective.phases, strict=True)
    ]
    assert found == [(1, 1, 1, None), (11, 1, 2, None), (21, 0, 2, None), (51, 0, 2, 0.1), (71, 7, 2, 0.1)]


def test_a_phase_adds_and_drops_sources():
    later = "{steps: 5, data.sources: {long: {files: books, split: file, weight: 3}, a: null}}"
    config = load_config("llama-tiny", [MIXTURE, f"phases=[{{steps: 5}}, {later}]"])
    weights = [{name: one.weight for name, one in phase.config.data.sources.items()} for phase in phases_of(config)]
    assert weights == [{"a": 1, "b": 1, "long": 0}, {"a": 0, "b": 1, "long": 3}]
    assert config.data.sources["long"].files == ("books",)


def test_a_learned_table_serves_the_longest_phase():
    config = load_config(
        "bert-tiny", ["phases=[{steps: 5}, {steps: 5, data.seq_len: 128}, {steps: 5, data.seq_len: 8}]"]
    )
    assert [phase.config.sized_model().max_positions for phase in phases_of(config)] == [128] * 3


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("steps: 5, model.width: 64", "phase 2: model.width"),
        ("steps: 5, optimizer.name: muon", "phase 2: optimizer.name"),
        ("steps: 5, objective.name: span", "phase 2: model.stack"),
        ("steps: 5, data.files: other", "phase 2: data.files.*data.sources"),
        ("steps: 5, data.seq_length: 9", "phase 2: .*data.seq_length.*data.seq_len"),
        ("steps: 5, objective.rate: 7", "phase 2: objective.rate=7"),
        ("steps: 5, objective.rat: 0.1", "phase 2: .*objective.rat\\b"),
        ("steps: 5, train.microbatches: 3", "phase 2: train.microbatches=3"),
        ("steps: 5, model.rope_factor: 4", "phase 2: model.rope_factor has no effect"),
        ("steps: 5, train.ramp_from: 8, train.ramp_steps: 6", "phase 2: .*train.ramp_steps"),
        ("steps: 5, tokens: 9", "phase 2: steps and tokens"),
        ("steps: 0", "phase 2: steps=0"),
        ("objective.rate: 0.2", "phase 2: .*steps or tokens"),
    ],
)
def test_a_phase_that_cannot_work_is_refused_with_its_number_and_key(second, message):
    with pytest.raises(UserError, match=message):
        load_config("modernbert-tiny", [f"phases=[{{steps: 5}}, {{{second}}}, {{steps: 5}}]"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases=5"], "phases must be a list"),
        (["phases=[{steps: 5, data: 3, data.seq_len: 4}]"], r"data\.seq_len .*data"),
        (["phases.0.steps=5"], r"phases\.0 .* 1 to 1"),
        (["phases=[{steps: 5}]", "train.steps=6"], r"train\.steps .* 6 .* 5"),
        (["train.tokens=5", "train.steps=6"], r"train\.steps and train\.tokens"),
        (["phases=[{steps: 901}, {}]"], "phase 2 .*902"),
        (["phases=[{steps: 5, optimizer.schedule: cooldown}]"], "optimizer.schedule=cooldown"),
        (["train.ramp_from=5", "train.ramp_steps=9"], "train.ramp_from=5"),
        (["train.ramp_from=4"], "train.ramp_steps"),
    ],
)
def test_lengths_that_do_not_add_up_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("modernbert-tiny", overrides)


def test_a_setting_that_only_a_later_phase_uses_is_accepted():
    cooldown = "phases=[{steps: 5}, {steps: 5, optimizer.schedule: cooldown}]"
    assert load_config("llama-tiny", ["optimizer.schedule=constant", "optimizer.final_ratio=0", cooldown])
    with pytest.raises(UserError, match=r"optimizer\.final_ratio has no effect.*optimizer\.schedule"):
        load_config("llama-tiny", ["optimizer.schedule=constant", "optimizer.final_ratio=0"])


@given(st.integers(2, 9), st.integers(1, 4), st.integers(1, 30), st.integers(0, 5))
def test_a_ramp_spends_equal_steps_at_each_multiple(sizes, first, steps, start):
    schedule = BatchSchedule(sizes * first, first, steps, start)
    batches = [schedule.at(step) for step in range(start + 1, start + 41)]
    assert batches == sorted(batches) and batches[0] == first and batches[steps - 1] < batches[steps] == sizes * first
    spent = [batches.count(first * multiple) for multiple in range(1, sizes)]
    assert sum(spent) == steps and max(spent) - min(spent) <= 1
    assert [schedule.rows(start, start + count) for count in range(41)] == [sum(batches[:count]) for count in range(41)]
    assert [schedule.steps_for(sum(batches[:7]) + extra) for extra in (0, 1)] == [7, 8]
    intervals = list(schedule.intervals(start + 2, start + 40))
    assert [schedule.at(low) for low, high in intervals for _ in range(low, high + 1)] == batches[1:]


def rates(*overrides):
    config = load_config(
        "llama-tiny", ["train.batch_size=4", "data.seq_len=10", "optimizer.learning_rate=1", *overrides]
    )
    return list(map(LearningRateSchedule(config), range(1, config.train.steps + 1)))


def test_a_phase_that_sets_no_rate_continues_the_schedule_by_tokens():
    linear = ["optimizer.schedule=linear", "optimizer.final_ratio=0", "optimizer.warmup_tokens=80"]
    assert rates(*linear, "phases=[{steps: 3}, {steps: 5, model.dropout: 0.1}]") == rates(*linear, "train.steps=8")
    doubled = rates(*linear, "phases=[{steps: 4}, {steps: 3, train.batch_size: 8}]")
    assert doubled == pytest.approx([0.5, 1, 7 / 8, 6 / 8, 4 / 8, 2 / 8, 0])


def test_a_phase_that_sets_the_schedule_starts_from_the_rate_before_it():
    phases = [
        "{steps: 4}",
        "{steps: 4, optimizer: {schedule: cooldown, cooldown_shape: one_minus_sqrt, final_ratio: 0.5}}",
        "{steps: 4, optimizer: {schedule: wsd, learning_rate: 2, warmup: 2, cooldown_tokens: 40, final_ratio: 0}}",
        "{steps: 2, optimizer: {schedule: constant, learning_rate: 3}}",
    ]
    decay = [0.5 + 0.5 * (1 - math.sqrt(step / 4)) for step in (1, 2, 3, 4)]
    found = rates("optimizer.schedule=constant", "optimizer.warmup=2", f"phases=[{', '.join(phases)}]")
    assert found == pytest.approx([0.5, 1, 1, 1, *decay, 1.25, 2, 2, 0, 3, 3])


@pytest.mark.parametrize("schedule", ["cosine", "wsd", "inverse_sqrt"])
def test_a_cooldown_is_the_same_as_a_phase_and_as_a_branch(schedule):
    base = [f"optimizer.schedule={schedule}", "train.steps=40"]
    parent, phased = rates(*base), rates(*base, "phases=[{steps: 20}, {optimizer.schedule: cooldown}]")
    # A phase that has set the rate does not move the start of a branch's cooldown.
    earlier = "phases=[{steps: 9}, {optimizer.learning_rate: 0.5}]"
    with mock.patch.object(Config, "check_effects"):
        branch = load_config("llama-tiny", [*base, earlier, "run.branch_from=parent", "optimizer.schedule=cooldown"])
    branched = LearningRateSchedule(branch, BranchPoint(step=20, learning_rate=parent[19]))
    assert phased == pytest.approx([*parent[:20], *map(branched, range(21, 41))])
    assert phased[29] == pytest.approx(0.55 * parent[19])


def test_the_modernbert_recipe_is_the_published_schedule():
    config = load_config("modernbert-base")
    phases, schedule = phases_of(config), LearningRateSchedule(config)
    assert [phase.tokens(phase.last_step) for phase in phases] == pytest.approx([1719e9, 250e9, 50e9], rel=1e-4)
    assert [(phase.batches.size, phase.config.model.rope_theta) for phase in phases] == [
        (4608, 1e4),
        *[(576, 16e4)] * 2,
    ]
    first, last = phases[0], phases[2]
    assert (first.batches.at(1), first.tokens(first.batches.ramp_end)) == (768, pytest.approx(50e9, rel=1e-3))
    assert first.tokens(schedule.curve(1).warmup_end) == pytest.approx(3e9, rel=1e-3)
    steps = [first.last_step, first.last_step + 1, last.first_step - 1 + last.steps // 4, last.last_step]
    assert list(map(schedule, steps)) == pytest.approx([8e-4, 3e-4, 1.5e-4, 0], rel=1e-3)


def test_a_recipe_with_phases_works_at_any_length_and_obeys_its_overrides():
    overrides = ["train.batch_size=16", "data.seq_len=128", "optimizer.learning_rate=1e-4"]
    config = load_config("modernbert-base", ["train.steps=1000", *overrides])
    assert spans(config) == [(1, 851), (852, 975), (976, 1000)]
    assert {(phase.batches.at(phase.first_step), phase.config.data.seq_len) for phase in phases_of(config)} == {
        (16, 128)
    }
    schedule = LearningRateSchedule(config)
    assert [schedule(step) for step in (50, 100, 900)] == pytest.approx([5e-5, 1e-4, 1e-4])
    longer = load_config("modernbert-base", ["train.steps=2000", *overrides])
    check_resumable(config, longer, 1000)
    assert spans(with_stored_defaults(longer, config)) == [(1, 851), (852, 975), (976, 2000)]
    short, long = (load_config("mmbert-tiny", [f"train.tokens={tokens}"]) for tokens in (2e5, 4e5))
    assert spans(with_stored_defaults(long, short))[:2] == spans(short)[:2] != spans(long)[:2]
    assert [load_config("mmbert-base", [f"train.steps={steps}"]).train.steps for steps in (1, 2, 3, 4)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("step", "change", "refusal"),
    [
        (600, "phases.2.objective.rate=0.2", None),
        (601, "phases.2.objective.rate=0.2", "(?s)phase 2.*objective.rate: 0.1 -> 0.2"),
        (300, "phases.1.steps=300", None),
        (301, "phases.1.steps=300", "(?s)step 301.*data.seq_len"),
        (600, "phases.1.steps=700", None),
        (601, "phases.1.steps=700", "step 601"),
        (1577, "phases.3={steps: 9, optimizer.schedule: cooldown}", None),
        (700, "phases.2.train.microbatches=2", None),
        (700, "phases.2.optimizer.learning_rate=2e-3", "step 601"),
        (700, "phases.2.steps=99", "train.steps"),
        (5, "phases=null", None),
        (700, "phases.1.model.remat=full", None),
    ],
)
def test_only_what_has_not_begun_may_change_on_resume(example, step, change, refusal):
    if refusal is None:
        check_resumable(example(), example(change), step)
    else:
        with pytest.raises(UserError, match=refusal):
            check_resumable(example(), example(change), step)


def test_a_branchs_override_holds_from_its_start_or_is_refused(example, tmp_path):
    parent, branch = example(), ["run.branch_from=parent", "objective.rate=0.05", "data.seq_len=128"]
    (path := tmp_path / "stored.yaml").write_text(to_yaml(parent))
    config = load_config(path, branch)
    check_branchable(parent, config, 700, Objective.of(config).settings)
    now = Objective.of(config).at(701).config
    assert (now.objective.rate, now.data.seq_len, now.train.batch_size, config.train.steps) == (0.05, 128, 4, 1577)
    with pytest.raises(UserError, match=r"objective\.rate=0\.05 has no effect"):
        check_branchable(parent, example(*branch[:2]), 700, Objective.of(config).settings)
    assert Objective.of(load_config(path, [branch[0], "data.seq_len=64"])).at(701).config.data.seq_len == 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases.1.data.seq_len=24"], "data.seq_len=24 has no effect"),
        (["phases=null", "train.batch_size=8", "train.tokens=1e7"], "train.tokens"),
        (["phases=null", "train.ramp_from=8", "train.ramp_steps=50"], "train.ramp_from has no effect"),
    ],
)
def test_a_branch_refuses_what_it_would_ignore_or_miscount(example, overrides, message):
    config = example("run.branch_from=parent", *overrides)
    with pytest.raises(UserError, match=message):
        check_branchable(example(), config, 700, Objective.of(config).settings)


def test_an_override_of_a_stored_config_leaves_its_phases_alone(example, tmp_path):
    stored = example(
        "phases.2.optimizer.learning_rate=1e-4", "phases.2.train.microbatches=2", "phases.1.model.dropout=0.1"
    )
    (path := tmp_path / "stored.yaml").write_text(to_yaml(stored))
    assert load_config(path, ["optimizer.learning_rate=2e-3"]) == stored
    with pytest.raises(UserError, match=r"train\.microbatches=4 has no effect"):
        check_resumable(stored, load_config(path, ["train.microbatches=4"]), 700)
    with pytest.raises(UserError, match=r"phases\.1\.model\.dropout"):
        load_config(path, ["model.dropout=0.2"])
    with pytest.raises(UserError, match=r"phases .*train\.steps"):
        load_config(path, ["phases=null"])
