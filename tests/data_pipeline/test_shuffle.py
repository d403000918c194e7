"""The shuffle in blocks: every row once an epoch, well-mixed batches, and lanes that stay on their hosts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.batches import HostBatch
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.rows import RowShape, row_draws
from blankverse.data_pipeline.sampling.shuffle import RowOrder, shuffle_indices
from tests.data_pipeline.support import RawMaker
from tests.support import assert_trees_close, store_of

WIDTH = 4


def loader_of(weights, batch_size, origin=None, rows=4096, maker=None, document_rows=None, **settings):
    """The ids count up through each source, and no two sources have the same length."""
    stores = {}
    for extra, name in enumerate("abc"):
        ids = np.arange((rows + extra) * WIDTH)
        stores[name] = store_of(np.split(ids, range(0, len(ids), (document_rows or 2 * rows) * WIDTH)[1:]))
    sources = {name: {"files": name, "weight": weight} for name, weight in weights.items()}
    data = DataConfig(sources=sources, holdout=0, **{"block_rows": 8, "open_blocks": 64} | settings)
    maker = maker or RawMaker(RowShape(WIDTH, 0))
    return Loader(data, {name: stores[name] for name in weights}, maker, batch_size=batch_size, seed=0, origin=origin)


def read_steps(loader, steps):
    """In order of row number."""
    batches = [loader.batch(step).arrays for step in steps]
    order = np.argsort(np.concatenate([batch["numbers"] for batch in batches]))
    return {name: np.concatenate([batch[name] for batch in batches])[order] for name in batches[0]}


@given(st.integers(2, 9), st.integers(16, 40), st.integers(0, 700), st.integers(0, 2**40), st.integers(0, 2**70))
def test_any_epoch_in_any_blocks_is_a_permutation(block_rows, lanes, extra, epoch, seed):
    order, size = RowOrder(block_rows, lanes), block_rows * lanes + extra
    cursors = epoch * size + np.arange(size)
    assert sorted(order.indices(cursors, size, seed)) == list(range(size))
    neighbours = order.neighbors(cursors, size, np.arange(size))
    assert (neighbours // size == epoch).all() and (neighbours != cursors).all()


def test_a_small_source_keeps_the_full_shuffle_and_a_large_one_has_a_block_for_each_lane():
    def chosen(tokens, **settings):
        return RowOrder.choose(DataConfig(**settings), tokens // 512, 512)

    assert chosen(2**26) == chosen(10**12, block_rows=1) == chosen(10**6, block_rows=64) == RowOrder()
    assert [chosen(2**27), chosen(10**12)] == [RowOrder(32, 8192), RowOrder(512, 8192)]
    assert chosen(10**6, block_rows=64, open_blocks=16) == RowOrder(64, 16)
    np.testing.assert_array_equal(RowOrder().indices(np.arange(99), 50, 3), shuffle_indices(np.arange(99), 50, 3))


def test_the_order_in_blocks_never_changes():
    """Stored runs depend on these."""
    assert RowOrder(512, 8192).indices(np.array([0, 1, 8192, 3 * 10**9]), 2 * 10**9 + 7, 5).tolist() == [
        1268625709,
        693929703,
        1268625710,
        1819967624,
    ]
    batch = loader_of({"a": 2, "b": 1}, 6).batch(100).arrays
    assert (batch["numbers"].tolist(), batch["windows"].tolist()) == (
        [595, 594, 598, 596, 597, 599],
        [601, 750, 1211, 225, 3192, 242],
    )
    assert loader_of({"a": 1}, 4, maker=Borrower(), document_rows=3).batch(9).arrays["other"][:, 0].tolist() == [
        15437,
        14249,
        12223,
        9267,
    ]


@pytest.mark.parametrize("turns", [1 / 8, 1, 4, 32])
def test_the_variance_of_a_mean_has_its_closed_form_even_if_each_block_is_a_topic_of_its_own(turns):
    """Up to one turn of the lanes, it is the full shuffle's. After that, a lane gives several rows of each block."""
    block_rows, lanes, size = 16, 32, 2**24 + 12_345
    rows, topics = int(turns * lanes), np.random.default_rng(0).normal(size=size // block_rows + 1)
    starts = lanes * 64 * np.arange(600)
    cursors = (starts[:, None] + np.arange(rows)).ravel()
    means = topics[RowOrder(block_rows, lanes).indices(cursors, size, 0) // block_rows].reshape(-1, rows).mean(axis=1)
    # Two rows of a lane that are `lag` turns apart share a block with probability 1 - lag / block_rows.
    lags = np.arange(1, min(turns, block_rows))
    expected = 1 + 2 * ((1 - lags / turns) * (1 - lags / block_rows)).sum()
    assert means.var() * rows == pytest.approx(expected, rel=0.15)


def test_a_batch_covers_a_sorted_corpus_as_evenly_as_the_full_shuffle():
    size, rows, order = 2 * 10**9, 8192, RowOrder(512, 8192)
    batches = np.array([order.indices(np.arange(rows) + step * 123_456_789, size, 0) for step in range(80)])
    distances = np.abs(np.sort(batches) / size - np.arange(rows) / rows).max(axis=1)
    assert distances.mean() * rows**0.5 == pytest.approx(np.sqrt(np.pi / 2) * np.log(2), abs=0.09)  # Kolmogorov's mean.
    assert np.abs(np.diff(batches)).mean() / size == pytest.approx(1 / 3, abs=0.005)
    assert all(len(np.unique(batch // 512)) == rows for batch in batches)


def test_the_lanes_do_not_all_open_a_new_block_at_once():
    order, size = RowOrder(32, 1024), 2**22
    blocks = order.indices(np.arange(65 * 1024), size, 0).reshape(65, 1024) // 32
    assert (blocks[1:] != blocks[:-1]).sum(axis=1).max() < 2 * 1024 / 32


def test_a_row_is_the_same_whatever_the_batch_size():
    weights = {"a": 3, "b": 0.7, "c": 1}
    small, large = read_steps(loader_of(weights, 6), range(1, 21)), read_steps(loader_of(weights, 40), range(1, 4))
    assert small["numbers"].tolist() == list(range(120))
    assert_trees_close(small, large, 0)


def test_a_branch_with_another_batch_size_read_each_row_once_an_epoch():
    parent = loader_of({"a": 3, "b": 2}, 24, rows=600)
    branch = loader_of({"a": 1, "b": 1, "c": 1}, 100, parent.mixture.branch_at(9, 0.0), rows=600)
    before, after = read_steps(parent, range(1, 10)), read_steps(branch, range(10, 48))
    windows, sources = (np.concatenate([before[name], after[name]]) for name in ("windows", "row_sources"))
    for source, size in enumerate([600, 601, 602]):
        first, second = windows[sources == source][: 2 * size].reshape(2, size).tolist()
        assert sorted(first) == sorted(second) == list(range(size)) and first != second
    assert all(order.has_blocks for order in branch.orders.values())


@pytest.mark.parametrize(
    ("weights", "batch_size", "most"), [({"a": 1}, 64, 1), ({"a": 1}, 72, 1.15), ({"a": 5, "b": 2.2, "c": 1}, 72, 1.3)]
)
def test_few_blocks_reach_more_than_one_host(weights, batch_size, most):
    loader, hosts = loader_of(weights, batch_size, rows=2**14, block_rows=16, open_blocks=128), {}
    for batch in (loader.batch(step).arrays for step in range(1, 81)):
        for position, block in enumerate(zip(batch["row_sources"], batch["windows"] // 16, strict=True)):
            hosts.setdefault(block, set()).add(position * 4 // batch_size)
    assert np.mean([len(own) for own in hosts.values()]) <= most


class Borrower(RawMaker):
    """Takes text from another document for each row, as next-sentence prediction does."""

    def __init__(self):
        super().__init__(RowShape(WIDTH, 0))
        self.fields |= {"other": self.fields["tokens"]}

    def make_batch(self, rows):
        other = rows.other_text(np.arange(len(rows)), np.ones(len(rows), int), rows.uniform("other", 1)[:, 0], WIDTH)
        return HostBatch(super().make_batch(rows).arrays | {"other": other.tokens})


@pytest.mark.parametrize("document_rows", [3, 2048, 4000])
def test_other_text_is_uniform_over_the_other_documents(document_rows):
    """With a document of 4,000 of the 4,096 rows, most rows have no neighbour outside it."""
    epoch = loader_of({"a": 1}, 4096, maker=Borrower(), document_rows=document_rows).batch(1).arrays
    own, other = (epoch[name] // (WIDTH * document_rows) for name in ("tokens", "other"))
    assert (epoch["other"] >= 0).all() and (other != own[:, :1]).all()
    first, starts = (
        (0, epoch["other"][:, 0]) if document_rows == 3 else (document_rows, epoch["other"][own[:, 0] == 0, 0])
    )
    counts = np.histogram(starts, 4, (first * WIDTH, 4096 * WIDTH))[0]
    assert np.abs(counts / counts.mean() - 1).max() < 0.3
    assert abs(np.corrcoef(own[:, 0], other[:, 0])[0, 1]) < 0.1 or document_rows > 3


@given(st.lists(st.integers(0, 2**62), min_size=1, max_size=5), st.integers(1, 41))
def test_rows_in_any_order_get_the_draws_of_their_place_in_philox(numbers, count):
    """The oracle makes a generator for each row, as release 0.1.0 did."""
    key = np.random.SeedSequence([7, 0]).generate_state(2, np.uint64)
    generators = (np.random.Generator(np.random.Philox(key=key, counter=one * -(-count // 4))) for one in numbers)
    np.testing.assert_array_equal(row_draws(7, np.array(numbers), "", count), [one.random(count) for one in generators])
