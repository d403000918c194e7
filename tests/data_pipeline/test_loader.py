import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.data_pipeline.loader import Loader, prefetched
from blankverse.data_pipeline.rows import NO_TOKEN, RowShape, Windows
from blankverse.data_pipeline.store import TokenStore, open_store
from blankverse.errors import UserError
from tests.support import Rig, assert_trees_close, random_documents, raw_rows, store_of

RIG = Rig("causal", "data.seq_len=8", "train.batch_size=4")


@given(st.lists(st.integers(1, 20), min_size=1, max_size=10), st.integers(1, 12), st.integers(0, 5), st.data())
def test_windows_are_slices_of_the_stream_that_they_never_build(lengths, width, gap, data):
    documents = random_documents(lengths)
    stream = [(token, number) for number, text in enumerate(documents) for token in [*text, *[NO_TOKEN] * gap]]
    slots = [slot for slot, (token, _) in enumerate(stream) if token != NO_TOKEN] + [len(stream)]
    start = data.draw(st.integers(0, sum(lengths) - 1))
    stop = data.draw(st.integers(start + 1, sum(lengths)))

    windows = Windows(store_of(documents), RowShape(width, gap), start, stop)
    indices = np.arange(len(windows) + 1)
    rows = windows.read(indices, indices, 0)

    for row, first in enumerate(range(slots[start], slots[stop], width)):
        cells = stream[first : min(first + width, slots[stop])]
        empty = width - len(cells)
        assert rows.tokens[row].tolist() == [token for token, _ in cells] + [NO_TOKEN] * empty
        assert rows.segments[row].tolist() == [number - cells[0][1] + 1 for _, number in cells] + [0] * empty
        continues = first and stream[first - 1][1] == cells[0][1]
        assert rows.previous[row] == (stream[first - 1][0] if continues else NO_TOKEN)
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


def test_the_order_and_the_draws_never_change():
    """Stored runs depend on these. If grain or NumPy changes them, the old algorithm must be kept here."""
    assert windows_of(numbered_loader(), [1, 14]) == [18, 35, 16, 7, 4, 35, 33, 28]
    assert numbered_loader().batch(3).arrays["row_keys"][0].tolist() == [3319368347, 3684040967]


def test_held_out_tokens_are_the_tail_and_are_never_trained_on():
    loader = numbered_loader(holdout=0.25)
    trained = {
        token for step in range(1, 11) for token in loader.batch(step).arrays["targets"].ravel() if token >= 1000
    }
    held_out = [token for batch in loader.validation(100) for token in batch.arrays["targets"].ravel() if token >= 1000]
    assert trained == set(range(1000, 1299))
    assert held_out == list(range(1299, 1399))
    assert sum((batch.arrays["segments"][:, 0] > 0).sum() for batch in loader.validation(5)) == 5


def test_a_holdout_of_everything_is_refused():
    with pytest.raises(UserError, match=r"data.holdout=500 leaves nothing"):
        numbered_loader(holdout=500)


class Counted:
    def __init__(self, array):
        self.array, self.reads = array, 0

    def __len__(self):
        return len(self.array)

    def __array__(self, dtype=None, copy=None):
        return self.array

    def __getitem__(self, index):
        self.reads += np.size(self.array[index])
        return self.array[index]


def test_step_one_million_takes_as_few_reads_as_step_ten():
    def reads(step):
        store = store_of(random_documents([7] * 10_000))
        counted = TokenStore(Counted(store.tokens), Counted(store.offsets), "")
        Loader(counted, RIG.host, batch_size=4, holdout=0.01, seed=0).training(step, step + 10)[0]
        return counted.tokens.reads + counted.offsets.reads

    assert reads(1_000_000) == reads(10) < 200


def test_rows_past_four_gibibytes_are_found(tmp_path):
    size = 5 * 2**30
    with (tmp_path / "tokens.bin").open("wb") as sparse:
        sparse.seek(2 * (size - 3))
        sparse.write(np.array([7, 8, 9], "<u2").tobytes())
    np.array([0, size - 3, size], "<i8").tofile(tmp_path / "offsets.bin")
    manifest = {"format_version": 1, "dtype": "<u2", "tokens": size, "documents": 2, "fingerprint": ""}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    windows = Windows(open_store(tmp_path), RowShape(4, gap=2), 0, size)
    last_two = np.array([len(windows) - 2, len(windows) - 1])
    assert windows.read(last_two, last_two, 0).tokens.tolist() == [[0, -1, -1, 7], [8, 9, -1, -1]]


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
    with prefetched(loader.training(5, 20), lambda batch: batch.arrays) as batches:
        for step, arrays in zip(range(5, 21), batches, strict=True):
            assert_trees_close(arrays, loader.batch(step).arrays, 0)
