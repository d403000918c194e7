"""The cache of chunks changes no batch, keeps to its memory, and saves a bucket's requests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.loopback_bucket import serving
from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.rows import RowShape
from blankverse.data_pipeline.sampling import read_ahead
from blankverse.data_pipeline.sampling.read_ahead import ChunkCache, ReadAhead, SourceDemand, plan_chunks
from blankverse.data_pipeline.sampling.shuffle import RowOrder
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows
from blankverse.errors import RunError
from tests.data_pipeline.support import RawMaker
from tests.data_pipeline.test_loader import stored_somehow
from tests.support import Rig, assert_trees_close, random_documents, store_of


@given(st.lists(st.integers(1, 20), min_size=2, max_size=14), st.integers(2, 9), st.integers(0, 3), st.data())
def test_any_stretch_is_read_from_the_chunks_as_from_the_stream(tmp_path_factory, lengths, width, gap, data):
    documents, sentences = random_documents(lengths), data.draw(st.booleans())
    store = store_of(documents) if sentences else stored_somehow(documents, data, tmp_path_factory.mktemp("pairs"))
    stream, shape = Stream(store, gap, sentences=sentences), RowShape(width, gap, sentences, slack=int(sentences))
    split = data.draw(st.integers(1, sum(lengths) - 1))
    edges = sorted(data.draw(st.sets(st.integers(0, split), max_size=6)))
    ranges = list(zip(edges[::2], edges[1::2], strict=False))
    sources = [Windows(stream, shape, 0, split, ranges=ranges), Windows(stream, shape, split, sum(lengths))]
    demands = [SourceDemand(one, RowOrder(data.draw(st.integers(1, 7)), 16), 1, 1, 1) for one in sources]
    cache = ChunkCache(data.draw(st.sampled_from([0, 5000, 10**6])))
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(read_ahead, "plan_chunks", lambda *_: [data.draw(st.integers(0, 9)) for _ in demands])
        reader = ReadAhead(stream, demands, cache)
    starts = np.arange(sources[1].slots.stops[-1])
    for length in (1, width + 2, 30):
        stops = np.minimum(starts + length, len(starts))
        for ours, expected in zip(reader.read(starts, stops), stream.read(starts, stops), strict=True):
            np.testing.assert_array_equal(ours, expected)
        assert cache.nbytes <= cache.capacity


@pytest.mark.parametrize("objective", ["causal", "nsp"])
def test_the_batches_are_the_same_on_any_hosts_with_any_memory(objective):
    rig = Rig(objective)
    stores = {name: store_of(random_documents([70, 9, 33] * count, count)) for name, count in (("a", 90), ("b", 4))}
    sources = {"a": {"files": "a", "weight": 3}, "b": {"files": "b"}}

    def loader(memory):
        settings = {"stages": {3: {"b": 9}}, "block_rows": 8, "open_blocks": 16, "read_ahead_mib": memory}
        return Loader(DataConfig(sources=sources, holdout=0, **settings), stores, rig.host, batch_size=12, seed=0)

    unbroken = loader(0)
    assert [order.has_blocks for order in unbroken.orders.values()] == [True, False]
    for first, hosts, memory in [(1, 1, 1), (2, 3, 0), (2, 4, 1)]:
        shares = [loader(memory).training(first, 9, rows) for rows in np.split(np.arange(12), hosts)]
        for step in range(first, 5):
            parts = [share[step - first].arrays for share in shares]
            joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            assert_trees_close(joined, unbroken.batch(step).arrays, 0)


class Sized:
    """All that a plan needs of a source's windows."""

    stride = 512

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows


@given(st.lists(st.tuples(st.integers(1, 30), st.sampled_from([0, 0.01, 1, 50])), min_size=1, max_size=40), st.data())
def test_the_chunks_that_are_in_use_together_fit_the_cache(sources, data):
    lanes, capacity = data.draw(st.sampled_from([20, 8192])), 2 ** data.draw(st.integers(20, 34))
    demands = [
        SourceDemand(Sized(2**bits), RowOrder.choose(DataConfig(), 2**bits, 512), weight, 1024, lanes)
        for bits, weight in sources
    ]
    used = 0
    for demand, rows in zip(demands, plan_chunks(demands, capacity), strict=True):
        whole = len(demand.windows) * 1024 if rows else 0
        used += min(whole, lanes * rows * 1024) if demand.order.has_blocks else whole
        assert demand.weight or not rows
    assert used <= capacity


def test_memory_goes_to_the_sources_that_are_read_most_and_can_use_it():
    def plan(*sources):
        demands = [
            SourceDemand(Sized(rows), RowOrder.choose(DataConfig(), rows, 512), w, 1024, 8192) for rows, w in sources
        ]
        return plan_chunks(demands, 2**30)

    assert plan((10**9, 1)) == [86]
    assert plan((10**9, 9), (10**9, 1), (10**9, 0)) == [64, 22, 0]
    assert plan((10**9, 1), (1000, 100)) == [86, 512]


def test_the_default_memory_grows_with_a_mixture_up_to_a_limit():
    def gibibytes(count, **settings):
        sources = {f"source{at}": {"files": "text"} for at in range(count)}
        return DataConfig(sources=sources, **settings).read_ahead_bytes / 2**30

    assert [gibibytes(0), gibibytes(3), gibibytes(50), gibibytes(3, read_ahead_mib=0)] == [1, 3, 8, 0]


class GatedStream:
    """Holds each read until it is let through."""

    gap = 0

    def __init__(self, error):
        self.stream, self.error = Stream(store_of([np.arange(99)]), 0), error
        self.reads, self.entered, self.gate = [], threading.Semaphore(0), threading.Event()

    def read_each(self, starts, stops):
        self.reads += starts.tolist()
        self.entered.release()
        assert self.gate.wait(60)
        if self.error and 0 in starts:
            raise self.error
        return self.stream.read_each(starts, stops)


@pytest.mark.parametrize("error", [None, RunError("the bucket is down")])
def test_threads_share_one_fetch_and_its_failure_which_is_not_kept(error):
    cache, stream = ChunkCache(10**6), GatedStream(error)
    with ThreadPoolExecutor(2) as pool:
        asking = []
        for wanted in ([(0, 9, None)], [(0, 9, None), (9, 20, None)]):
            asking.append(pool.submit(cache.get, wanted, stream))
            assert stream.entered.acquire(timeout=60)
        stream.gate.set()
        assert [future.exception(60) for future in asking] == [error, error]
    assert stream.reads == [0, 9]
    stream.error = None
    assert cache.get([(0, 9, None)], stream)[0, 9, None].tokens.tolist() == list(range(9))


@pytest.fixture(scope="module")
def bucket():
    with serving() as bucket:
        yield bucket


def requests_of(bucket, batches, steps):
    bucket.answered.clear()
    for step in steps:
        batches[step]
    return len(bucket.answered)


def test_a_host_asks_a_bucket_about_three_times_for_a_block_and_not_for_each_row(bucket, caplog):
    """Next-sentence prediction reads the most: ids, index, sentence bits, and all three for other documents."""
    rig, rows = Rig("nsp", "data.seq_len=64"), slice(32, 64)
    store = bucket.put_store("large", rig.tokenizer, [300, 2000, 700] * 100, parts=10_000)

    def batches(first_step, **settings):
        data = DataConfig(**{"block_rows": 64, "open_blocks": 128} | settings)
        return Loader(data, {"": store}, rig.host, batch_size=128, seed=0).training(first_step, 10**9, rows)

    for first_step in (10, 10**6):
        in_blocks = batches(first_step)
        assert 2 * 32 <= requests_of(bucket, in_blocks, [0]) <= 3.5 * 32
    # In 64 steps, each of the host's 32 lanes goes through one block.
    assert 2 * 32 <= requests_of(bucket, in_blocks, range(1, 65)) <= 3.5 * 32
    assert "row by row" not in caplog.text
    assert requests_of(bucket, batches(10, block_rows=1), [0]) > 3.5 * 32
    assert "row by row" in caplog.text


@pytest.mark.parametrize("memory", [0, 1])
def test_held_out_batches_are_fetched_once_if_they_fit(bucket, memory):
    rig = Rig("nsp")
    store = bucket.put_store("held-out", rig.tokenizer, [300] * 20, parts=2)
    loader = Loader(DataConfig(holdout=0.5, read_ahead_mib=memory), {"": store}, rig.host, batch_size=4, seed=0)
    first = list(loader.validation(12)[""])
    assert (requests_of(bucket, loader.validation(12)[""], range(3)) == 0) == bool(memory)
    for again, batch in zip(loader.validation(12)[""], first, strict=True):
        assert_trees_close(again.arrays, batch.arrays, 0)
    np.testing.assert_array_equal(
        loader.validation(12, slice(2, 4))[""][0].arrays["inputs"], first[0].arrays["inputs"][2:]
    )
    assert not loader.validation(9)[""][2].arrays["segments"][1:].any()


def test_a_small_source_is_fully_shuffled_and_fetched_once(bucket):
    store = bucket.put_store("small", Rig("causal").tokenizer, [300, 2000, 700] * 100, parts=2)
    loader = Loader(DataConfig(holdout=0), {"": store}, RawMaker(RowShape(512, 1)), batch_size=256, seed=0)
    batches = loader.training(1, 99)
    assert loader.orders[""] == RowOrder()
    assert 0 < requests_of(bucket, batches, [0]) < 10
    assert requests_of(bucket, batches, range(1, 12)) == 0
