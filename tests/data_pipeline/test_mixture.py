from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from blankverse import UserError
from blankverse.configs.batch_schedule import BatchSchedule
from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.sampling.mixture import BranchPoint, Mixture
from tests.support import Rig, assert_trees_close, random_documents, store_of

WEIGHTS = st.lists(st.sampled_from([0, 1e-9, 0.001, 0.1, 1 / 3, 1, 7, 1e6]), min_size=4, max_size=4).filter(any)


def data_of(weights, **settings):
    sources = {name: {"files": name, "weight": weight} for name, weight in weights.items()}
    return DataConfig(sources=sources, holdout=0, **settings)


def mixture_of(weights, origin=BranchPoint(), batch_size=10, sizes=None, **settings):  # noqa: B008
    """An epoch of a source has as many rows as it has tokens."""
    sizes = sizes or dict.fromkeys(weights, 1000)
    keys = {name: f"{name}:{sizes[name]}" for name in weights}
    data = data_of(weights, **settings)
    return Mixture(data, keys, batch_size, origin, cursor_at=lambda name, epochs: int(epochs * sizes[name]))


def by_name(weights):
    return dict(zip("abcd", weights, strict=True))


@given(WEIGHTS, WEIGHTS, st.integers(1, 50), st.booleans())
def test_each_source_gives_its_rows_in_order_and_in_proportion_to_the_weights_in_force(first, second, step, is_legacy):
    before = mixture_of(by_name(first), BranchPoint(legacy_sources=["a:1000"] if is_legacy else []))
    after = mixture_of(by_name(second), before.branch_at(step))
    parts = before.locate(np.arange(step * 10)), after.locate(np.arange(step * 10, 1000))
    sources, places = np.concatenate(parts, axis=1)
    for source in range(4):
        assert places[sources == source].tolist() == list(range((sources == source).sum()))
    for weights, (chosen, _) in zip((first, second), parts, strict=True):
        counts = np.bincount(chosen, minlength=4)
        assert np.abs(counts - len(chosen) * np.array(weights) / sum(weights)).max() < 4
        assert not counts[np.array(weights) == 0].any()
    assert list(after.cursors_after(100).values()) == np.bincount(sources, minlength=4).tolist()


@given(WEIGHTS, st.sampled_from([0, 10**13]))
def test_a_run_of_format_1_keeps_its_chain_of_sources(weights, first):
    """That release gave each source in turn the floor of its fraction of the rows that the earlier ones left."""

    def counts(rows):
        exact, result = [Fraction(str(weight)) for weight in weights], []
        for index, weight in enumerate(exact):
            result.append(int((rows - sum(result)) * (weight and weight / sum(exact[index:]))))
        return np.array(result)

    sources, cursors = mixture_of(by_name(weights), BranchPoint(legacy_sources=["a:1000"])).locate(
        first + np.arange(40)
    )
    for row in range(40):
        before = counts(first + row)
        source = (counts(first + row + 1) - before).argmax()
        assert (sources[row], cursors[row]) == (source, before[source])


def test_shares_are_exact_far_into_a_run():
    mixture = mixture_of({"a": 0.7, "b": 0.299999999, "c": 1e-9}, batch_size=10**6)
    assert mixture.cursors_after(10**9) == {"a": 7 * 10**14, "b": 299999999 * 10**6, "c": 10**6}


@given(WEIGHTS, st.integers(1, 50))
def test_unchanged_weights_and_a_new_source_of_weight_0_change_no_row(weights, step):
    later, whole = np.arange(step * 10, 1000), mixture_of(by_name(weights))
    unchanged = mixture_of(by_name(weights) | {"e": 0}, whole.branch_at(step))
    np.testing.assert_array_equal(unchanged.locate(later), whole.locate(later))


@pytest.mark.parametrize(("exponent", "top"), [(0.3, None), (0.7, 60), (1, 110)])
def test_temperature_sampling_of_many_sources_has_the_closed_form(exponent, top):
    sizes = {
        f"{index:04}": int(size)
        for index, size in enumerate(np.random.default_rng(0).permutation(np.geomspace(1e4, 1e12, 1833)))
    }
    mixture = mixture_of(dict.fromkeys(sizes, 1), batch_size=4608, sizes=sizes, size_exponent=exponent, top_sources=top)
    shares = np.array(list(sizes.values()), float) ** exponent
    shares[np.argsort(-shares)[top or len(shares) :]] = 0
    counts = np.array(list(mixture.cursors_after(1000).values()))
    assert np.abs(counts - 4608000 * shares / shares.sum()).max() < 8
    sources, cursors = mixture.locate(mixture.numbers(1001))
    assert (counts + np.bincount(sources, minlength=1833)).tolist() == list(mixture.cursors_after(1001).values())
    assert (cursors >= counts[sources]).all()


def test_a_cap_spreads_a_small_source_over_its_phase_and_the_others_make_up_for_it():
    sizes, weights = {"a": 10_000, "b": 1000, "c": 30}, {"a": 1, "b": 3, "c": 4}
    first = mixture_of(weights, batch_size=BatchSchedule(10, last_step=100), sizes=sizes, max_epochs=2)
    assert first.cursors_after(100) == {"a": 235, "b": 705, "c": 60}
    assert first.cursors_after(50)["c"] == pytest.approx(30, abs=1)
    second = mixture_of(weights, first.branch_at(100), BatchSchedule(10, last_step=600), sizes, max_epochs=2)
    assert second.cursors_after(600) == {"a": 3940, "b": 2000, "c": 60}
    with pytest.raises(UserError, match=r"data\.max_epochs .*21,060 .*21,070"):
        mixture_of(weights, first.branch_at(100), BatchSchedule(10, last_step=2207), sizes, max_epochs=2)


@given(WEIGHTS, st.lists(st.integers(1, 300), min_size=4, max_size=4), st.integers(1, 40))
def test_no_source_ever_exceeds_its_cap(weights, sizes, steps):
    room = sum(int(1.5 * size) for size, weight in zip(sizes, weights, strict=True) if weight)
    assume(10 * steps <= room)
    mixture = mixture_of(
        by_name(weights), batch_size=BatchSchedule(10, last_step=steps), sizes=by_name(sizes), max_epochs=1.5
    )
    counts = np.bincount(mixture.locate(np.arange(10 * steps))[0], minlength=4)
    assert (counts <= 1.5 * np.array(sizes)).all() and not counts[np.array(weights) == 0].any()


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
    return Loader(data_of(weights), stores, rig.host, batch_size=8, seed=0, origin=origin)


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
