import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.rows import NO_TOKEN, RowShape
from blankverse.data_pipeline.sampling import stream
from blankverse.data_pipeline.sampling.shuffle import shuffle_indices
from blankverse.data_pipeline.sampling.stream import Stream
from blankverse.data_pipeline.sampling.windows import Windows
from blankverse.data_pipeline.stores.megatron import open_megatron
from blankverse.data_pipeline.stores.store import TokenStore
from blankverse.errors import UserError
from tests.data_pipeline.support import write_megatron
from tests.support import WORDS, Rig, assert_trees_close, random_documents, raw_rows, store_of

RIG = Rig("causal", "data.seq_len=8", "train.batch_size=4")


def stored_somehow(documents, data, folder):
    """In several pairs, of ours or of Megatron's, with or without sentences and special tokens."""
    cuts = data.draw(st.sets(st.integers(0, len(documents)), max_size=3))
    stores = []
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(documents)})):
        if data.draw(st.booleans()):
            stores.append(store_of(documents[start:stop]))
            continue
        before, after = ([RIG.tokenizer[name]] * data.draw(st.booleans()) for name in ("bos", "eos"))
        framed = [np.array([*before, *text, *after]) for text in documents[start:stop]]
        sentence = data.draw(st.sampled_from([3, 99]))
        write_megatron(folder / str(start), [np.split(ids, range(sentence, len(ids), sentence)) for ids in framed])
        stores.append(open_megatron(f"{folder}/{start}.idx", RIG.tokenizer))
    return TokenStore.concatenate(stores)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=14), st.integers(1, 30), st.integers(0, 5), st.data())
def test_windows_are_slices_of_the_stream_that_they_never_build(tmp_path_factory, lengths, width, gap, data):
    documents = random_documents(lengths)
    store = stored_somehow(documents, data, tmp_path_factory.mktemp("pairs"))
    assert [ids.tolist() for ids in store] == [ids.tolist() for ids in documents]
    whole = [(token, number) for number, text in enumerate(documents) for token in [*text, *[NO_TOKEN] * gap]]
    slots = [slot for slot, (token, _) in enumerate(whole) if token != NO_TOKEN] + [len(whole)]
    start = data.draw(st.integers(0, sum(lengths) - 1))
    stop = data.draw(st.integers(start + 1, sum(lengths)))

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(stream, "_PAGE_DOCUMENTS", data.draw(st.sampled_from([1, 2, 512])))
        windows = Windows(Stream(store, gap), RowShape(width, gap), start, stop)
        indices = np.arange(len(windows) + 1)
        rows = windows.read(indices, indices, 0)

    for row, first in enumerate(range(slots[start], slots[stop], width)):
        cells = whole[first : min(first + width, slots[stop])]
        empty = width - len(cells)
        assert rows.tokens[row].tolist() == [token for token, _ in cells] + [NO_TOKEN] * empty
        assert rows.segments[row].tolist() == [number - cells[0][1] + 1 for _, number in cells] + [0] * empty
        continues = row and whole[first - 1][1] == cells[0][1]
        assert rows.previous[row] == (whole[first - 1][0] if continues else NO_TOKEN)
    assert row == len(windows) - 1
    assert not rows.segments[-1].any()


def numbered_loader(tokens=399, **options):
    """One document whose ids count up, so that a row's first target says which window it is."""
    return RIG.loader([np.arange(1000, 1000 + tokens)], **options)


def windows_of(loader, steps):
    return [int(first - 1000) // 8 for step in steps for first in loader.batch(step).arrays["targets"][:, 0]]


def test_each_epoch_is_a_new_permutation_of_all_rows():
    order = windows_of(numbered_loader(), range(1, 26))
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] not in (order[50:], list(range(50)))
    assert windows_of(numbered_loader(seed=1), range(1, 6)) not in (order[:20], order[50:70])


@given(st.integers(1, 300), st.integers(0, 2**40), st.integers(0, 2**70))
def test_any_epoch_of_any_size_is_a_permutation(size, epoch, seed):
    assert sorted(shuffle_indices(epoch * size + np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_looks_random():
    orders = shuffle_indices(np.arange(7 * 70_000), 7, 0).reshape(-1, 7)
    pairs = np.bincount(orders[:, 0] * 7 + orders[:, 1], minlength=49).reshape(7, 7)[~np.eye(7, dtype=bool)]
    assert np.abs(pairs / pairs.mean() - 1).max() < 0.1
    # In a large source, neighbouring places are as far apart as independent draws: a third of it on average.
    indices = shuffle_indices(np.arange(20_000), 2 * 10**9, 0) / (2 * 10**9)
    assert (indices.mean(), np.abs(np.diff(indices)).mean()) == pytest.approx((1 / 2, 1 / 3), abs=0.01)


def test_the_order_and_the_draws_never_change():
    """Stored runs depend on these. If NumPy changes them, the old algorithm must be kept here."""
    assert windows_of(numbered_loader(), [1, 14]) == [32, 11, 23, 8, 0, 14, 20, 46]
    assert numbered_loader().batch(3).arrays["row_keys"][0].tolist() == [3319368347, 3684040967]


def test_a_holdout_of_everything_is_refused():
    with pytest.raises(UserError, match=r"data.holdout=500 "):
        numbered_loader(holdout=500)


@pytest.fixture
def reads(monkeypatch):
    """How many ranges of bytes each round of reading has asked for."""
    from blankverse.data_pipeline.stores import file_pair as pairs
    from blankverse.storage import folders

    rounds = []

    def counted(ranges):
        rounds.extend([len(ranges)] * bool(ranges))
        return folders.read_ranges(ranges)

    for module in (stream, pairs):
        monkeypatch.setattr(module, "read_ranges", counted)
    return rounds


def test_step_one_million_takes_as_few_reads_as_step_ten(reads):
    def reads_before(step):
        reads.clear()
        RIG.loader(random_documents([7] * 10_000), holdout=0.01).training(step, step + 10)[0]
        return sum(reads)

    assert reads_before(1_000_000) == reads_before(10) < 15


def test_opening_takes_as_few_rounds_of_reading_for_many_held_out_ranges_as_for_one(reads):
    documents = random_documents([40] * 10_000)

    def rounds(holdout):
        reads.clear()
        RIG.loader(documents, holdout=holdout)
        return len(reads)

    assert rounds(0.2) == rounds(9) == 1


def test_the_search_is_short_however_uneven_the_documents_are(reads, tmp_path):
    """A sparse file: one document of a billion tokens, and then short ones, so that every guess is far too early."""
    lengths = np.array([10**9, *[1] * 200_000])
    write_megatron(tmp_path / "uneven", lengths=lengths)
    windows = Windows(
        Stream(open_megatron(f"{tmp_path}/uneven.idx", RIG.tokenizer), 0), RowShape(8, 0), 0, int(lengths.sum())
    )
    reads.clear()
    index = np.array([(10**9 + 16) // 8])
    assert windows.read(index, index, 0).segments.tolist() == [list(range(1, 9))]
    assert len(reads) < 25


def test_rows_past_four_gibibytes_are_found(tmp_path):
    lengths = np.array([2**30] * 4 + [2**30 - 3, 3])
    write_megatron(tmp_path / "large", lengths=lengths)
    with (tmp_path / "large.bin").open("r+b") as sparse:
        sparse.seek(-6, 2)
        sparse.write(np.array([7, 8, 9], "<u2").tobytes())
    windows = Windows(Stream(open_megatron(f"{tmp_path}/large.idx", RIG.tokenizer), 2), RowShape(4, 2), 0, 5 * 2**30)
    last_two = np.array([len(windows) - 2, len(windows) - 1])
    assert windows.read(last_two, last_two, 0).tokens.tolist() == [[0, -1, -1, 7], [8, 9, -1, -1]]


@pytest.mark.parametrize(("objective", "text"), [("causal", "targets"), ("mlm", "inputs")])
@pytest.mark.parametrize("mean_length", [10, 100, 704])
def test_packing_fills_99_in_100_positions_and_drops_no_token(objective, text, mean_length):
    """704 tokens are five and a half rows."""
    lengths = np.random.default_rng(0).geometric(1 / mean_length, 100_000 // mean_length)
    documents = np.split(np.arange(lengths.sum()) + 1000, np.cumsum(lengths)[:-1])
    rows = len(Rig(objective, "data.seq_len=128").loader(documents).train_rows[""])
    epoch = Rig(objective, "data.seq_len=128", f"train.batch_size={rows}").loader(documents).batch(1).arrays
    seen = epoch[text].copy()
    if objective == "mlm":
        seen[np.nonzero(epoch["scored"])[0], epoch["selected"][epoch["scored"]]] = epoch["targets"][epoch["scored"]]
    assert (epoch["segments"] > 0).mean() >= 0.99
    assert np.sort(seen[seen > WORDS + 99]).tolist() == list(range(1000, 1000 + lengths.sum()))


def test_draws_depend_on_the_seed_the_purpose_and_the_row_number_alone():
    def draws(first, rows=1, purpose="a", seed=0):
        return raw_rows(RowShape(4, 0), [[]] * rows, first, seed).uniform(purpose, 2001)

    together = draws(2**40, rows=3)
    np.testing.assert_array_equal(together[2], draws(2**40 + 2)[0])
    others = [together[1], draws(0)[0], draws(2**40, purpose="b")[0], draws(2**40, seed=1)[0]]
    assert not any(set(other) & set(together[0]) for other in others)
    assert together.mean() == pytest.approx(0.5, abs=0.02)


def test_prefetching_keeps_the_order():
    loader = numbered_loader()
    with loader.prefetch(loader.training(5, 20), lambda batch: batch.arrays) as batches:
        for step, arrays in zip(range(5, 21), batches, strict=True):
            assert_trees_close(arrays, loader.batch(step).arrays, 0)
