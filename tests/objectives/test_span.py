from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.errors import UserError
from blankverse.objectives.seq2seq.spans import SpanNoise, SpanRuns, run_lengths
from tests.support import WORDS, Rig, random_documents, tiny_config

T5 = SpanNoise(0.15, 3.0)


def splice(source, target):
    """The text back from an input and its target, each ending in EOS."""
    spans = {}
    for token in target[:-1]:
        if token >= WORDS:
            span = spans[token] = []
        else:
            span.append(token)
    assert [key for key in spans if spans[key]] == [token for token in source[:-1] if token >= WORDS]
    assert list(spans) == list(range(target[0], target[0] - len(spans), -1)) and all(list(spans.values())[:-1])
    return [word for token in source[:-1] for word in spans.get(token, [token])]


@pytest.mark.parametrize(
    ("raw", "lengths", "counts"),
    [(141, (128, 29), (21, 7)), (568, (512, 114), (85, 28)), (1137, (1024, 229), (171, 57))],
)
def test_t5s_lengths(raw, lengths, counts):
    assert (T5.raw_length(lengths[0]), T5.lengths(raw), T5.counts(raw)) == (raw, lengths, counts)


def test_counts_are_rounded_in_float64():
    assert T5.counts(190)[0] == 28


def test_at_half_density_the_target_is_no_longer_than_the_input():
    noise = SpanNoise(0.5, 3.0)
    assert all(noise.lengths(noise.raw_length(length))[1] <= length for length in range(4, 300))


def test_there_are_fifteen_equally_likely_masks_that_start_kept_and_end_in_noise():
    draws = np.random.default_rng(0).random((15000, 10))
    each = [np.full(len(draws), count) for count in (10, *SpanNoise(0.4, 2.0).counts(10))]
    masks = Counter(map(tuple, run_lengths(draws, np.arange(len(draws)), *each).reshape(-1, 4)))
    assert len(masks) == 15
    assert all(min(runs) > 0 and sum(runs[1::2]) == 4 and sum(runs) == 10 for runs in masks)
    assert max(abs(count - 1000) for count in masks.values()) < 120


@given(st.lists(st.lists(st.integers(2, 40), max_size=4), min_size=1, max_size=5), st.integers(0, 99))
def test_a_batch_has_the_runs_that_each_text_would_get_alone(lengths_by_row, seed):
    def composition(draws, parts):
        return np.diff([0, *sorted(np.argsort(draws[1:])[: parts - 1] + 1), len(draws)])

    noise, draws = SpanNoise(0.4, 2.0), np.random.default_rng(seed).random((len(lengths_by_row), 160))
    texts, expected = [], []
    for row, lengths in enumerate(lengths_by_row):
        for length, own in zip(lengths, np.split(draws[row], np.cumsum(lengths, dtype=int)), strict=False):
            removed, spans = noise.counts(length)
            texts.append((row, length, removed, spans))
            expected += zip(composition(own[removed:], spans), composition(own[:removed], spans), strict=True)
    assert run_lengths(draws, *np.array(texts, int).reshape(-1, 4).T).tolist() == [list(pair) for pair in expected]


def test_a_row_by_hand():
    rig = Rig("span", "objective.density=0.4", "objective.mean_span=1", "data.seq_len=8", "train.batch_size=1")
    s0, s1, eos, pad = (rig.tokenizer[name] for name in ("<extra_id_0>", "<extra_id_1>", "eos", "pad"))
    batch = rig.batch([[[10, 11, 12, 13]]])
    assert (s0, s1) == (len(rig.tokenizer) - 1, len(rig.tokenizer) - 2)
    assert batch["inputs"][0, :6].tolist() == [10, s0, 12, s1, eos, pad]
    assert batch["targets"][0, :6].tolist() == [s0, 11, s1, 13, eos, pad]
    assert batch["decoder_inputs"][0, :6].tolist() == [pad, s0, 11, s1, 13, pad]
    assert batch["decoder_segments"][0, :6].tolist() == [1, 1, 1, 1, 1, 0]


def test_inputs_and_targets_rebuild_the_source_for_lengths_2_to_600():
    rig, texts = Rig("span", "data.seq_len=600", "train.batch_size=599"), random_documents(range(2, 601))
    host, batch = rig.host, rig.batch([[text] for text in texts])
    for row, text in enumerate(texts):
        source = batch["inputs"][row][batch["segments"][row] > 0]
        target = batch["targets"][row][batch["decoder_segments"][row] > 0]
        assert (len(source), len(target)) == T5.lengths(len(text))
        assert source[-1] == target[-1] == host.tokenizer["eos"]
        assert splice(source, target) == text.tolist()


def test_a_row_inside_one_document_is_exactly_full():
    batch = Rig("span", "data.seq_len=512").batch([random_documents([568])])
    assert batch["segments"][0].tolist() == [1] * 512
    assert batch["decoder_segments"][0].tolist() == [1] * 114


@pytest.mark.parametrize("sampler", ["reference", "unbiased"])
def test_a_histogram_by_position_tells_the_samplers_apart(sampler):
    rig = Rig("span", "data.seq_len=64", "train.batch_size=4000", f"objective.sampler={sampler}")
    targets = rig.batch([[np.arange(60)]] * 4000)["targets"]
    shares = np.bincount(targets[targets < WORDS], minlength=60) / 4000
    assert shares.mean() == pytest.approx(0.15)
    if sampler == "reference":
        assert (shares[0], shares[-1]) == (0, 1)
    else:
        assert np.abs(shares - 0.15).max() < 0.02


@given(st.lists(st.lists(st.integers(1, 4), min_size=2, max_size=8), min_size=1, max_size=4), st.data())
def test_rotating_runs_is_rotating_the_mask(texts, data):
    def masks(runs):
        flat = np.repeat(np.tile([0, 1], len(runs.kept)), np.stack(runs[1:], axis=1).ravel())
        return [
            one.tolist()
            for one in np.split(flat, np.cumsum(np.bincount(runs.texts, runs.kept + runs.noise), dtype=int)[:-1])
        ]

    texts = [text[: len(text) // 2 * 2] for text in texts]
    runs = SpanRuns(np.array([len(text) // 2 for text in texts]), *np.concatenate(texts).reshape(-1, 2).T)
    shifts = np.array([data.draw(st.integers(0, sum(text) - 1)) for text in texts])
    assert masks(runs.rotate(shifts)) == [
        np.roll(mask, by).tolist() for mask, by in zip(masks(runs), shifts, strict=True)
    ]


def test_the_papers_illustration_has_a_closing_sentinel(monkeypatch):
    rig = Rig("span", "objective.density=0.5", "objective.mean_span=1.5", "objective.sampler=unbiased")
    monkeypatch.setattr(SpanRuns, "rotate", lambda *_: SpanRuns(*map(np.array, ([3], [1, 1, 1], [2, 1, 0]))))
    (a, b, c, d, e, f), eos = range(6), rig.tokenizer["eos"]
    s0, s1, s2 = (rig.tokenizer[f"<extra_id_{index}>"] for index in range(3))
    batch = rig.batch([[[a, b, c, d, e, f]]])
    assert batch["inputs"][0][batch["segments"][0] > 0].tolist() == [a, s0, d, s1, f, eos]
    assert batch["targets"][0][batch["decoder_segments"][0] > 0].tolist() == [s0, b, c, s1, e, s2, eos]


def test_the_closing_sentinel_is_one_more_target_token():
    plain, closed = (
        Rig("span", "data.seq_len=128", f"objective.closing_sentinel={value}").batch([random_documents([141])])
        for value in ("false", "true")
    )
    *spans, eos = plain["targets"][0].tolist()
    assert closed["targets"][0].tolist() == [*spans, spans[0] - 7, eos]
    np.testing.assert_array_equal(closed["inputs"], plain["inputs"])


def test_a_corpus_of_single_tokens_is_refused():
    with pytest.raises(UserError, match=r"one token.*data.split"):
        Rig("span").loader(random_documents([1] * 50)).check()


RIGS = [
    Rig("span", "data.seq_len=64", f"objective.sampler={sampler}", f"objective.closing_sentinel={closing}")
    for sampler in ("reference", "unbiased")
    for closing in ("false", "true")
]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.sampled_from(RIGS))
def test_every_token_is_either_in_a_row_or_counted_as_dropped(lengths, rig):
    windows = rig.loader(random_documents(lengths)).train_rows[""]
    indices = np.arange(len(windows))
    rows = windows.read(indices, indices, 0)
    batch, kept = rig.host.make_batch(rows), 0
    arrays = batch.arrays
    for row in indices:
        texts = (rows.tokens[row, rows.is_text[row] & (rows.segments[row] == one)] for one in range(1, 99))
        pieces = iter(piece.tolist() for piece in texts)
        for segment in range(1, arrays["segments"][row].max() + 1):
            in_decoder = arrays["decoder_segments"][row] == segment
            target = arrays["targets"][row][in_decoder]
            text = splice(arrays["inputs"][row][arrays["segments"][row] == segment], target)
            assert any(piece[: len(text)] == text for piece in pieces)
            assert arrays["decoder_inputs"][row][in_decoder].tolist() == [rig.tokenizer["pad"], *target[:-1]]
            kept += len(text)
    assert kept + batch.counters["dropped_tokens"] == sum(lengths)


@pytest.mark.parametrize("mean_length", [30, 300, 3000])
def test_packing_drops_under_one_token_in_two_hundred(mean_length):
    lengths = np.random.default_rng(0).geometric(1 / mean_length, 200_000 // mean_length) + 1
    rig = Rig("span", "data.seq_len=512", "train.batch_size=300")
    assert rig.loader(random_documents(lengths)).batch(1).counters["dropped_tokens"] < 300 * 512 / 200


def test_too_few_sentinels_is_refused_with_the_config():
    with pytest.raises(UserError, match=r"128 spans.*100 sentinels.*objective.sentinels=128"):
        tiny_config("span", "data.seq_len=512", "objective.density=0.5")


def test_spans_that_cannot_be_kept_apart_are_refused():
    with pytest.raises(UserError, match=r"density=0\.8.*mean_span=1"):
        tiny_config("span", "objective.density=0.8", "objective.mean_span=1")
