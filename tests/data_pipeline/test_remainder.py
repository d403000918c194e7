"""A change in the rows' shape skips and repeats nothing. The ids count up through the corpus, so each is unique."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.configs.data import DataConfig
from blankverse.data_pipeline.batches import Field, HostBatch
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.rows import NO_TOKEN, RowShape
from blankverse.data_pipeline.sampling import remainder
from tests.support import Rig, assert_trees_close, store_of

FIRST_ID, BATCH = 1000, 4


class RowsMaker:
    def __init__(self, shape):
        self.row_shape, row = shape, (shape.width,)
        self.fields = dict.fromkeys(("tokens", "segments", "resumed"), Field(row))
        self.fields |= {"starts": Field(row, "bool"), "epochs": Field((), "int64"), "numbers": Field((), "int64")}

    def make_batch(self, rows):
        resumed = np.pad(rows.previous[:, None], ((0, 0), (0, self.row_shape.width - 1)), constant_values=NO_TOKEN)
        arrays = {"tokens": rows.tokens, "segments": rows.segments, "starts": rows.sentence_starts}
        arrays["resumed"] = resumed if rows.resumed is None else rows.resumed
        return HostBatch(arrays | {"epochs": rows.epochs, "numbers": rows.numbers})


def split(lengths, first=FIRST_ID):
    return np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def chain(data, stores, makers, steps):
    """Yield each phase's loader with its steps, starting each where the one before it ended."""
    origin, first = None, 1
    for maker, count in zip(makers, steps, strict=True):
        loader = Loader(data, stores, maker, batch_size=BATCH, seed=0, origin=origin)
        if count is None:
            sizes = [progress.cursor_at(progress.epoch + 1) for progress in loader.progress.values()]
            count = len(sizes) * max(sizes) // BATCH + 2
        yield loader, range(first, first + count)
        origin, first = loader.mixture.branch_at(first + count - 1), first + count


@st.composite
def shapes(draw, gaps):
    width, gap = draw(st.integers(5, 40)), draw(gaps)
    slack = draw(st.sampled_from([0, 0, (width - 1) // 3]))
    return RowShape(
        width, gap, sentences=bool(slack), slack=slack, gap_is_end=gap == 1 and not slack and draw(st.booleans())
    )


@given(
    lengths=st.lists(st.integers(1, 90), min_size=12, max_size=20),
    phases=st.integers(0, 2).flatmap(lambda gap: st.lists(shapes(st.just(gap)), min_size=2, max_size=4))
    | st.lists(shapes(st.integers(0, 2)), min_size=2, max_size=3),
    steps=st.lists(st.integers(1, 9), min_size=3, max_size=3),
    block_rows=st.sampled_from([1, 2]),
    holdout=st.sampled_from([0, 0.1]),
    sorts=st.booleans(),
)
def test_every_epoch_has_each_token_once_in_passages_of_its_document(
    lengths, phases, steps, block_rows, holdout, sorts
):
    documents = split([*lengths, 300])
    owners = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    positions = np.concatenate([np.arange(len(document)) for document in documents])
    data = DataConfig(holdout=holdout, block_rows=block_rows, open_blocks=16)
    by_epoch, dropped = {}, 0
    with mock.patch.object(remainder, "_MAX_SORTED_ROWS", 2**20 if sorts else 0):
        for loader, own in chain(
            data, {"": store_of(documents)}, map(RowsMaker, phases), [*steps[: len(phases) - 1], None]
        ):
            shape = loader._shape
            for batch in loader.training(own[0], own[-1]):
                dropped += batch.counters.get("dropped_tokens", 0)
                for tokens, segments, resumed, starts, epoch in zip(
                    *(batch.arrays[name] for name in ("tokens", "segments", "resumed", "starts", "epochs")), strict=True
                ):
                    by_epoch.setdefault(epoch, []).extend(tokens[tokens != NO_TOKEN].tolist())
                    used = segments[: np.count_nonzero(segments)]
                    assert set(np.diff(used, prepend=0)) <= {0, 1} and used.all()
                    for segment in np.unique(used):
                        slots, first = tokens[segments == segment], np.argmax(segments == segment)
                        text = slots[slots != NO_TOKEN] - FIRST_ID
                        assert (np.diff(text) == 1).all() and len(set(owners[text])) <= 1
                        if len(text) and segment < used.max():
                            is_end = text[-1] + FIRST_ID == documents[owners[text[0]]][-1]
                            assert len(slots) - len(text) in ({0, is_end} if shape.gap_is_end else {shape.gap})
                        if len(text) and not holdout:
                            assert resumed[first] == (text[0] + FIRST_ID - 1 if positions[text[0]] else NO_TOKEN)
                    if shape.sentences:
                        assert (starts[tokens >= 0] == (positions[tokens[tokens >= 0] - FIRST_ID] % 4 == 0)).all()

    (held_out,) = loader.mixture.origin.holdouts.values()
    trained = set(range(FIRST_ID, FIRST_ID + len(owners))) - {FIRST_ID + at for one in held_out for at in range(*one)}
    whole = [by_epoch[epoch] for epoch in sorted(by_epoch)[:-1]]
    assert whole and all(len(set(tokens)) == len(tokens) and set(tokens) <= trained for tokens in by_epoch.values())
    assert sum(len(trained) - len(tokens) for tokens in whole) == dropped
    if all(later.gap <= earlier.gap for earlier, later in itertools.pairwise(phases)):
        assert dropped == 0


@pytest.mark.parametrize("lengths", [(8, 32, 12), (32, 8, 8), (16, 17, 16)])
def test_a_causal_model_predicts_each_token_and_each_end_once_from_the_token_before_it(lengths):
    documents = split(np.random.default_rng(0).integers(1, 60, 30))
    rigs = [Rig("causal", f"data.seq_len={length}") for length in lengths]
    bos, eos, pairs = rigs[0].tokenizer["bos"], rigs[0].tokenizer["eos"], []
    for loader, steps in chain(
        DataConfig(holdout=0), {"": store_of(documents)}, [rig.host for rig in rigs], [3, 3, None]
    ):
        rows = loader.progress[""].cursor_at(1) - loader.mixture.cursors_after(steps[0] - 1)[""]
        batches = [loader.batch(step).arrays for step in steps]
        inputs, targets, segments = (
            np.concatenate([one[name] for one in batches])[:rows] for name in ("inputs", "targets", "segments")
        )
        pairs += zip(inputs[segments > 0].tolist(), targets[segments > 0].tolist(), strict=True)
    assert sorted(pairs) == sorted(pair for one in documents for pair in itertools.pairwise([bos, *one.tolist(), eos]))


def test_a_source_in_blocks_fills_longer_rows_with_consecutive_text():
    data = DataConfig(holdout=0, block_rows=256, open_blocks=16)
    makers = [RowsMaker(RowShape(width, 2)) for width in (30, 254)]
    with mock.patch.object(remainder, "_MAX_SORTED_ROWS", 0):
        *_, (loader, steps) = chain(data, {"": store_of(split([900_000]))}, makers, [2000, 50])
        segments = np.concatenate([loader.batch(step).arrays["segments"] for step in steps])
    assert (segments.max(axis=1) == 1).mean() > 0.9
    assert loader.describe_remainders() is None


def test_hosts_and_the_read_ahead_give_the_same_batches_in_a_mixture_whose_sources_began_at_other_lengths():
    stores = {name: store_of(split([50, 700, 9], 1000 * at)) for at, name in enumerate("abc", 1)}
    origin, step = None, 0
    for width, weights in ((6, [1, 0, 0]), (10, [1, 1, 0]), (24, [1, 2, 1])):
        sources = {name: {"files": name, "weight": weight} for name, weight in zip("abc", weights, strict=True)}
        data = DataConfig(sources=sources, holdout=0, block_rows=2, open_blocks=16)
        loader = Loader(data, stores, RowsMaker(RowShape(width, 2)), batch_size=8, seed=0, origin=origin)
        origin, step = loader.mixture.branch_at(step + 5), step + 5
    assert [bool(progress.remainder) for progress in loader.progress.values()] == [True, True, False]
    for step in range(11, 30):
        parts = [loader.training(step, step, slice(row, row + 2))[0].arrays for row in range(0, 8, 2)]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        assert_trees_close(joined, loader.batch(step).arrays, 0)
        assert sorted(joined["numbers"]) == list(range(8 * step - 8, 8 * step))
