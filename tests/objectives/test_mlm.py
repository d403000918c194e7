import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.objectives.packing import frame
from tests.support import WORDS, Rig, random_documents, random_params, uneven_rows


def originals(batch):
    ids = batch["inputs"].copy()
    rows, slots = np.nonzero(batch["scored"])
    ids[rows, batch["selected"][rows, slots]] = batch["targets"][rows, slots]
    return ids


@pytest.mark.parametrize(
    ("length", "text", "settings", "count"),
    [
        (128, 126, [], 19),
        (512, 510, [], 77),
        (512, 510, ["objective.max_predictions=20"], 20),
        (128, 1, [], 1),
        (128, 28, [], 4),
        (16, 14, ["objective.rate=1"], 14),
    ],
)
def test_the_count_follows_berts_rule(length, text, settings, count):
    batch = Rig("mlm", f"data.seq_len={length}", *settings).batch([random_documents([text])])
    assert batch["scored"].sum(1).tolist() == [count] + [0] * 7


def test_selection_and_replacement_over_ten_thousand_rows():
    rig = Rig("mlm", "data.seq_len=128", "train.batch_size=10000")
    batch = rig.loader(random_documents(np.random.default_rng(0).integers(1, 400, 500))).batch(1).arrays
    scored, selected = batch["scored"], batch["selected"]
    shown, targets = np.take_along_axis(batch["inputs"], selected, 1)[scored], batch["targets"][scored]
    masked = shown == rig.tokenizer["mask"]

    assert np.take_along_axis(batch["segments"], selected, 1)[scored].min() > 0
    assert targets.max() < WORDS
    assert shown[~masked].max() < WORDS
    assert (np.diff(selected)[scored[:, 1:]] > 0).all()
    assert scored.sum() / (batch["segments"] > 0).sum() == pytest.approx(0.15, abs=0.002)
    assert masked.mean() == pytest.approx(0.8, abs=0.004)
    assert (shown == targets).mean() == pytest.approx(0.1 + 0.1 / WORDS, abs=0.003)
    replacements = np.bincount(shown[~masked & (shown != targets)], minlength=WORDS)
    assert np.abs(replacements / replacements.mean() - 1).max() < 0.3
    by_position = np.bincount(selected[scored], minlength=128)[2:-3]
    assert np.abs(by_position / by_position.mean() - 1).max() < 0.12


def test_a_row_gets_a_fresh_mask_in_each_epoch():
    rig = Rig("mlm", "train.batch_size=1")
    loader = rig.loader(random_documents([28]))
    first, second = loader.batch(1).arrays, loader.batch(2).arrays
    np.testing.assert_array_equal(originals(first), originals(second))
    assert first["selected"].tolist() != second["selected"].tolist()


RIG = Rig("mlm", "data.seq_len=9", "train.batch_size=1")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_every_token_appears_once_an_epoch_between_cls_and_sep(lengths):
    documents = random_documents(lengths)
    windows = RIG.loader(documents).train_rows[""]
    indices = np.arange(len(windows))
    rows = windows.read(indices, indices, 0)
    batch = RIG.host.make_batch(rows).arrays
    text = []
    for ids, segments, positions in zip(originals(batch), batch["segments"], batch["positions"], strict=True):
        assert (np.diff((segments > 0).astype(int)) <= 0).all(), "padding is on the right"
        for segment in range(1, segments.max() + 1):
            first, *inner, last = ids[segments == segment]
            assert (first, last) == (RIG.tokenizer["cls"], RIG.tokenizer["sep"])
            assert positions[segments == segment].tolist() == list(range(len(inner) + 2))
            assert inner
            text += inner
    assert text == np.concatenate(documents).tolist()
    assert frame(rows, 1, 2, 3).is_text.sum() == sum(lengths)


def test_uniform_loss_is_the_log_of_the_vocabulary():
    rig = Rig("mlm")
    zeros = jax.tree.map(np.zeros_like, random_params(rig.steps.abstract_model))
    assert rig.evaluate(zeros, rig.batch(uneven_rows(rig)))["loss"] == pytest.approx(
        math.log(len(rig.tokenizer)), abs=1e-5
    )
