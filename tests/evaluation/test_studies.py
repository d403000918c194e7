import html.parser
import json
import re
import shutil
import signal

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import blankverse
from blankverse.configs.loader import read_config
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from blankverse.evaluation.studies import run
from blankverse.evaluation.studies.config import list_studies, read_study
from blankverse.evaluation.studies.results import (
    StudyResults,
    TrialResult,
    apply_holm,
    estimate_difference,
    estimate_mean,
)
from blankverse.evaluation.studies.scaling import ScalingPoint, can_fit, fit_law
from blankverse.evaluation.studies.tables import make_tables
from blankverse.objectives.registry import Objective
from blankverse.trainer import train as start
from tests.finetuning.support import write_task
from tests.support import TINY, cli, read_metrics, snapshot

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>"


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


def sample_chinchilla(rng, noise):
    points = []
    for flops in np.geomspace(1e18, 1e21, 6):
        for size in np.geomspace(0.2, 5, 7) * (flops / 120) ** 0.5:
            loss = 1.69 + 406.4 / size**0.34 + 410.7 / (flops / 6 / size) ** 0.28
            points.append(ScalingPoint(size, flops / 6 / size, flops, loss * np.exp(noise * rng.normal())))
    return points


def test_the_fit_recovers_a_known_law_and_its_best_size():
    law = fit_law(sample_chinchilla(np.random.default_rng(0), 0)).law
    assert [law.floor, law.a, law.b, law.alpha, law.beta] == pytest.approx([1.69, 406.4, 410.7, 0.34, 0.28], rel=1e-3)
    best = scipy.optimize.minimize_scalar(
        lambda x: 406.4 / 10 ** (0.34 * x) + 410.7 / (1e22 / 6 / 10**x) ** 0.28, (8, 11)
    )
    assert law.best_size(1e22) == pytest.approx(10**best.x, rel=1e-3)


@pytest.mark.parametrize("sweeps", [1, pytest.param(20, marks=pytest.mark.wide)])
def test_its_intervals_are_narrow_and_hold_the_truth_despite_noise_and_a_diverged_run(sweeps):
    rng, held = np.random.default_rng(0), []
    for _ in range(sweeps):
        points = sample_chinchilla(rng, 0.003)
        fit = fit_law([*points, points[17]._replace(loss=2 * points[17].loss)])
        for name, truth in (("alpha", 0.34), ("beta", 0.28), ("growth", 0.28 / 0.62)):
            _, low, high = fit.interval(name)
            assert high - low < 0.12
            held.append(low < truth < high)
    assert np.mean(held) > 0.85


def test_one_budget_gives_no_law_however_many_sizes_and_seeds():
    points = sample_chinchilla(np.random.default_rng(0), 0)
    assert can_fit(points[:14])
    assert not can_fit([one._replace(tokens=one.tokens + seed) for one in points[:7] for seed in range(3)])


def test_a_cross_test_is_refused_for_arms_whose_rows_differ(corpus, tmp_path):
    arms = {f"rows-{length}": {"data": {"seq_len": length}} for length in (32, 64)}
    (tmp_path / "a.yaml").write_text(
        json.dumps({"extends": "bert-tiny", "arms": arms, "cross_tests": {"mlm": {"name": "mlm"}}})
    )
    result = cli(
        "compare",
        tmp_path / "a.yaml",
        f"data.files={corpus}",
        "data.vocab_size=420",
        "--flops",
        1e12,
        "--out",
        tmp_path / "out",
    )
    assert "cross-test mlm" in result.stderr and "rows-32" in result.stderr and "rows-64" in result.stderr


def test_intervals_are_students_and_welchs_and_verdicts_follow_holm():
    one, other = [0.71, 0.74, 0.69], [0.60, 0.68, 0.52, 0.61]
    assert estimate_mean(one).margin == pytest.approx(np.ptp(scipy.stats.ttest_1samp(one, 0).confidence_interval()) / 2)
    for baseline in (other, [0.6] * 3):
        variances = np.array([np.var(side, ddof=1) / len(side) for side in (one, baseline)])
        gap, error = np.mean(one) - np.mean(baseline), np.sqrt(variances.sum())
        t = scipy.stats.t(error**4 / (variances**2 / [len(one) - 1, len(baseline) - 1]).sum())
        assert estimate_difference(one, baseline) == pytest.approx((gap, t.ppf(0.975) * error, 2 * t.sf(gap / error)))
    assert (
        estimate_difference([279 / 408] * 3, [129 / 408] * 3).p_value
        is estimate_difference([0.5], other).p_value
        is None
    )
    assert apply_holm([0.04, 0.001, 0.03, 0.016]) == [False, True, False, True]


def test_losses_are_compared_only_under_one_comparability_key():
    arms = {"a": ("x", 3.0, 0.50), "b": ("y", 1.0, 0.51), "c": ("x", 2.0, 0.90)}
    outcomes = [
        TrialResult(arm, 1e9, seed, "", 1e9, 1, 1, 1, 1, 1.0, loss + seed / 100, key, {"t f1": score + seed / 100})
        for seed in range(3)
        for arm, (key, loss, score) in arms.items()
    ]
    means, differences, _ = make_tables(StudyResults(outcomes))
    assert [row[-1][:2] for row in means.rows] == ["A:", "B:", "A:"]
    assert [(row[0], row[3], row[-1]) for row in differences.rows] == [
        ("b", "t f1", "no significant difference"),
        ("c", "t f1", "better"),
        ("c", "loss A", "better"),
    ]


def test_results_keep_their_stored_keys(tmp_path):
    results = StudyResults([TrialResult(arm, 1e9, 0, "", 1e9, 1, 1, 1, 1, 1.0, 2.0, "key", {}) for arm in "ab"])
    results.write(tmp_path)
    stored, printed = json.loads((tmp_path / "results.json").read_text()), results.to_json()
    assert stored["outcomes"] == printed["outcomes"]
    assert stored["outcomes"][0]["yardstick"] == "key"
    assert printed["means"][0]["figure"] == printed["differences"][0]["figure"] == "loss A"
    assert StudyResults.read(tmp_path) == results


@pytest.mark.parametrize("name", list_studies())
def test_each_shipped_study_has_arms_that_differ(name):
    study = read_study([name], flops=(), seeds=None, tasks=())
    configs = [Objective.of(read_config(*study.resolve_arm(arm), None)).config.model_dump_json() for arm in study.arms]
    assert len(set(configs)) == len(configs) > 1


def small_settings(corpus):
    return [*TINY, f"data.files={corpus}", "data.vocab_size=420", "data.holdout=0.2", "log.peak_tflops=1"]


def test_a_dry_runs_tokenizer_does_not_outlast_its_settings(corpus, tmp_path):
    for size in (300, 290):
        cli(
            "compare",
            "gpt-tiny",
            f"data.files={corpus}",
            f"data.vocab_size={size}",
            "--flops",
            1e12,
            "--out",
            tmp_path,
            "--dry-run",
        )
        assert len(read_tokenizer(tmp_path / "tokenizer")) == size


def test_every_head_and_generator_is_paid_for(corpus, tmp_path):
    def steps(*configs):
        planned = cli(
            "compare",
            *configs,
            *small_settings(corpus),
            "--flops",
            1e11,
            "--seeds",
            1,
            "--out",
            tmp_path / configs[0],
            "--dry-run",
            "--json",
        )
        return [config["train"]["steps"] for config in json.loads(planned.stdout)]

    (mlm, rtd), (causal, mtp) = steps("bert-tiny", "electra-tiny"), steps("llama-tiny", "mtp-tiny")
    vocabulary = len(read_tokenizer(tmp_path / "bert-tiny/tokenizer"))
    blocks, head = 2 * 32 * (12 * 32**2 + 2 * 32 * 32), 5 * 32 * (vocabulary + 32)
    assert mlm == pytest.approx(1e11 / (6 * 8 * (blocks + head)), rel=0.01)
    assert rtd < 0.8 * mlm
    assert mtp < 0.8 * causal


@pytest.mark.slow
def test_a_study_goes_on_after_a_stop_and_is_reported(prose, tmp_path, monkeypatch):
    write_task(tmp_path / "moods", "classify", (60, 20))
    study = {"extends": "bert-tiny", "arms": {"mlm": None}, "flops": 6e8, "seeds": 2}
    study |= {"cross_tests": {"half": {"name": "mlm", "mask_share": 0.5}, "nsp": {"name": "nsp"}}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    command = [
        "compare",
        tmp_path / "study.yaml",
        *small_settings(prose),
        "--task",
        f"classify={tmp_path / 'moods'}",
        "--out",
        tmp_path / "out",
        "--json",
    ]
    train, begun = start.train, []

    def stopping_the_third(objective):
        begun.append(objective.config.objective.name)
        return start.TrainResult(None, 0, {}, signal.SIGTERM) if len(begun) == 3 else train(objective)

    monkeypatch.setattr(run.train, "train", stopping_the_third)
    assert cli(*command).exit_code == 143
    done = snapshot(tmp_path / "out/runs")
    result = json.loads(cli(*command).stdout)

    assert begun == ["mlm", "classify", "mlm", "mlm", "classify"]
    assert done.items() <= snapshot(tmp_path / "out/runs").items()
    first, second = result["outcomes"]
    assert first["scores"].keys() == {"moods accuracy", "half loss"}
    assert first["loss"] == read_metrics(tmp_path / "out" / first["run"])[-1]["validation_loss"] != second["loss"]
    assert first["flops"] == pytest.approx(6e8, rel=0.05)
    assert first["tokens_scored"] == pytest.approx(0.15 * first["tokens_read"], rel=0.15)
    report = ParsedPage(tmp_path / "out/report.html").text
    assert "moods accuracy" in report and "Tokens scored" in report and "[MASK]" not in report
    assert "optimizer.learning_rate: " in cli(*command, "optimizer.learning_rate=1").stderr
    assert (
        "other text"
        in cli(*command, f"data.files={tmp_path / 'moods/train.jsonl'}", "data.text_field=sentence2").stderr
    )


@pytest.mark.slow
@pytest.mark.wide
def test_a_sweep_goes_through_a_scheduler_and_gets_a_law(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    arms = {f"w{width}": {"model": {"width": width, "ffn_width": 2 * width}} for width in (16, 24, 32)}
    (tmp_path / "sweep.yaml").write_text(json.dumps({"extends": "llama-tiny", "arms": arms, "seeds": 1}))
    settings = [one for one in small_settings(corpus) if not one.startswith("model.width")]
    result = cli(
        "compare",
        tmp_path / "sweep.yaml",
        *settings,
        "--flops",
        1e9,
        "--flops",
        3e9,
        "--on",
        "local",
        "--out",
        tmp_path / "out",
        "--json",
    )
    assert list(json.loads(result.stdout)["laws"]) == ["A"]
    assert len(list((tmp_path / "out/runs").glob("*/*/job/outcome.json"))) == 6
    assert "The compute-optimal size" in ParsedPage(tmp_path / "out/report.html").text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gpt-tiny", "other.yaml", "--flops", 1e13], "data.holdout"),
        (["gpt-tiny", "bert-tiny"], "--flops"),
        (["sentence-task"], "sentence-tasks"),
        (["rtd-vs-mlm", "--task", "classify=."], r"train\.\*"),
        (["rtd-vs-mlm", "--task", "text2text=moods"], "arm mlm.*text2text"),
        (["rtd-vs-mlm", "--task", "regress=moods"], "train.jsonl, line 1: .*label.*number"),
    ],
)
def test_a_study_that_cannot_be_fair_or_finish_never_begins(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path / "moods", "classify")
    (tmp_path / "other.yaml").write_text("extends: gpt-tiny\ndata: {holdout: 0.1}\n")
    result = cli("compare", *words, "--out", "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert re.search(message, result.stderr)


def test_a_report_is_one_file_in_which_text_stays_text(job, tmp_path):
    (tmp_path / "hostile.txt").write_text(f"{HOSTILE} " * 200)
    settings = [f"data.files={tmp_path / 'hostile.txt'}", "train.steps=2"]
    one = blankverse.train(job(*settings, name="<b>$x^$")).run_dir
    other = blankverse.train(job(*settings, "optimizer.learning_rate=0.5")).run_dir

    assert cli("report", one, other, "--out", tmp_path / "page.html").exit_code == 0
    assert "alert" not in ParsedPage(tmp_path / "page.html").text
    assert cli("report", one, other, "--out", tmp_path / "page.html", "--samples").exit_code == 0

    page = ParsedPage(tmp_path / "page.html")
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert [source[:18] for source in page.sources] == ["data:image/svg+xml"] * 9  # Loss, speed and health.
    assert all(words in page.text for words in ("<script>alert(1)", "<b>$x^$", "optimizer.learning_rate0.0030.5"))
    assert "train.steps" not in page.text

    (tmp_path / "hostile.txt").unlink()
    shutil.rmtree(other / "checkpoints")
    cli("report", other, "--out", tmp_path / "page.html", "--samples")
    assert "hostile.txt" in ParsedPage(tmp_path / "page.html").text
