import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture
from tests.support import Rig, assert_trees_close, random_documents, store_of

WEIGHTS = st.lists(st.sampled_from([0, 1e-9, 0.001, 0.1, 1 / 3, 1, 7, 1e6]), min_size=4, max_size=4).filter(any)


def data_of(weights, stages=None):
    sources = {name: {"files": name, "weight": weight} for name, weight in weights.items()}
    return DataConfig(sources=sources, stages=stages or {}, holdout=0)


def mixture_of(weights, stages=None, origin=BranchPoint(), batch_size=10):  # noqa: B008
    return Mixture(data_of(weights, stages), {name: f"tokens of {name}" for name in weights}, batch_size, origin)


def by_name(weights):
    return dict(zip("abcd", weights, strict=True))


@given(WEIGHTS, WEIGHTS, st.integers(2, 50))
def test_each_source_gives_its_rows_in_order_and_in_proportion_to_the_weights_in_force(first, second, step):
    mixture = mixture_of(by_name(first), {step: by_name(second)})
    sources, places = mixture.locate(np.arange(1000))
    for source in range(4):
        assert places[sources == source].tolist() == list(range((sources == source).sum()))
    for weights, chosen in zip((first, second), np.split(sources, [(step - 1) * 10]), strict=True):
        counts = np.bincount(chosen, minlength=4)
        assert np.abs(counts - len(chosen) * np.array(weights) / sum(weights)).max() < 4
        assert not counts[np.array(weights) == 0].any()
    assert list(mixture.cursors_after(100).values()) == np.bincount(sources, minlength=4).tolist()


@given(WEIGHTS, WEIGHTS, st.integers(2, 50), st.sampled_from([-1, 0, 10**12]))
def test_a_steps_rows_by_source_are_the_rows_that_are_located_one_by_one(first, second, stage, later):
    mixture, step = mixture_of(by_name(first), {stage: by_name(second)}), stage + later
    sources, cursors = mixture.locate_step(step)
    numbers = mixture.row_numbers(step, sources, cursors)
    assert sorted(numbers) == list(range((step - 1) * 10, step * 10))
    np.testing.assert_array_equal(mixture.locate(numbers), (sources, cursors))


def test_shares_are_exact_far_into_a_run():
    mixture = mixture_of({"a": 0.7, "b": 0.299999999, "c": 1e-9}, batch_size=10**6)
    assert mixture.cursors_after(10**9) == {"a": 7 * 10**14, "b": 299999999 * 10**6, "c": 10**6}


def test_a_stage_changes_only_the_sources_that_it_names_and_the_order_in_the_file_means_nothing():
    mixture = mixture_of({"b": 1, "a": 1, "c": 0}, {21: {"a": 0}, 11: {"c": 2}})
    assert [list(mixture.cursors_after(step).values()) for step in (10, 20, 50)] == [
        [50, 50, 0],
        [75, 75, 50],
        [75, 175, 250],
    ]


@given(WEIGHTS, WEIGHTS, st.integers(1, 50))
def test_a_branch_has_the_rows_of_a_stage_that_begins_there(first, second, step):
    later = np.arange(step * 10, 1000)
    origin = mixture_of(by_name(first)).branch_at(step, 0.0)
    staged = mixture_of(by_name(first), {step + 1: by_name(second)})
    np.testing.assert_array_equal(mixture_of(by_name(second), origin=origin).locate(later), staged.locate(later))
    unchanged = mixture_of(by_name(first), origin=origin)
    np.testing.assert_array_equal(unchanged.locate(later), mixture_of(by_name(first)).locate(later))


def test_a_cursor_outlives_a_branch_that_drops_its_source_and_a_change_of_batch_size():
    origin = mixture_of({"a": 1, "b": 1}).branch_at(10, 0.0)
    origin = mixture_of({"b": 1}, origin=origin, batch_size=3).branch_at(20, 0.0)
    assert (origin.step, origin.rows) == (20, 130)
    assert mixture_of({"a": 1, "b": 0, "c": 1}, origin=origin).cursors_after(21) == {"a": 55, "b": 80, "c": 5}


def three_sources(rig, origin=None, **weights):
    """Each source has ids of its own, which count up."""
    documents = {
        name: np.split(np.arange(size) + 1000 * place, np.cumsum([len(one) for one in random_documents([5, 40, 9])]))
        for place, (name, size) in enumerate({"a": 900, "b": 400, "c": 100}.items(), 1)
    }
    stores = {name: store_of(documents[name]) for name in weights}
    return Loader(data_of(weights, {4: {"b": 5}}), stores, rig.host, batch_size=8, seed=0, origin=origin)


@pytest.mark.parametrize("objective", ["causal", "mlm", "span"])
def test_two_then_one_then_four_hosts_read_the_global_batches_of_an_unbroken_run(objective):
    rig = Rig(objective)
    unbroken = three_sources(rig, a=3, b=2, c=1)
    for step, hosts in enumerate([2, 2, 2, 1, 1, 1, 4, 4, 4], 1):
        shares = [slice(host * 8 // hosts, (host + 1) * 8 // hosts) for host in range(hosts)]
        parts = [three_sources(rig, a=3, b=2, c=1).training(step, 9, rows)[0].arrays for rows in shares]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        assert_trees_close(joined, unbroken.batch(step).arrays, 0)


def test_new_weights_neither_repeat_nor_skip_a_row():
    rig = Rig("causal", "data.seq_len=8")
    parent = three_sources(rig, a=3, b=2)
    branch = three_sources(rig, parent.mixture.branch_at(6, 0.0), c=1, b=1, a=4)
    batches = [(parent if step <= 6 else branch).batch(step).arrays for step in range(1, 50)]
    targets, sources = (np.concatenate([batch[name] for batch in batches]) for name in ("targets", "row_sources"))
    for source, (name, size) in enumerate({"a": 900, "b": 400, "c": 100}.items()):
        epoch = targets[sources == source][: len(branch.train_rows[name])]
        assert np.sort(epoch[epoch >= 1000]).tolist() == (np.arange(size) + 1000 * (source + 1)).tolist()
