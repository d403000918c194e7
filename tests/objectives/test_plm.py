import itertools

import jax
import numpy as np
import pytest

from blankverse import Tokens, UserError
from blankverse.kernels.attention.masks import Mask
from blankverse.models.context import Context
from blankverse.models.parameters import AbstractModel
from blankverse.models.xlnet import Streams
from tests.support import WORDS, Rig, random_documents, random_params, tiny_config

VOCAB = 3


def log_probabilities(rows, ranks):
    """Of each token of each row, from its query state, in a model of two layers."""
    abstract_model, ids = AbstractModel(Rig("plm").objective.device_half(VOCAB)), np.array(rows)
    tokens = Tokens(ids, np.ones_like(ids), np.zeros_like(ids), ranks=np.broadcast_to(ranks, ids.shape))
    logits = jax.jit(lambda params: abstract_model.bind(params).logits(tokens, context=Context()))(
        random_params(abstract_model)
    )
    return np.asarray(jax.nn.log_softmax(logits))


@pytest.mark.parametrize("ranks", [[0, 3, 0, 1, 2, 0], [4, 2, 1, 3]], ids=["partial", "full"])
def test_the_fillings_of_the_targets_have_probabilities_that_sum_to_one(ranks):
    ranks = np.array(ranks)
    rows = np.ones((VOCAB ** ranks.max(), len(ranks)), int)
    rows[:, ranks > 0] = list(itertools.product(range(VOCAB), repeat=ranks.max()))
    predicted = log_probabilities(rows, ranks)
    own = np.take_along_axis(predicted, rows[..., None], axis=2)[..., 0]
    assert np.exp(own[:, ranks > 0].sum(axis=1)).sum() == pytest.approx(1, abs=1e-5)

    for target in np.flatnonzero(ranks):
        earlier = rows[:, ranks < ranks[target]]
        is_like_first = (earlier == earlier[0]).all(axis=1)
        change = np.abs(predicted[:, target] - predicted[0, target]).max(axis=1)
        assert change[is_like_first].max() < 1e-6, "it ignores its own token and all later ones"
        assert is_like_first.all() or change[~is_like_first].min() > 1e-5


def test_the_masks_allow_the_pairs_that_they_should():
    context, targets = 7, 5
    ranks = np.random.default_rng(0).permutation([0] * context + [*range(1, targets + 1)])[None]
    allowed = Streams(None, ranks, np.flatnonzero(ranks)[None]).allowed(Mask("full", *[np.ones_like(ranks)] * 2))[0]
    content, queries = allowed[: context + targets], allowed[context + targets :]
    pairs = context * (context + targets) + targets * (targets - 1) // 2
    assert (content[ranks[0] == 0].sum() + queries.sum(), content.sum()) == (pairs, pairs + targets)


def test_a_row_has_85_targets_of_512_in_short_spans_at_even_rates():
    rig = Rig("plm", "data.seq_len=512", "train.batch_size=600")
    batch = rig.batch([random_documents([510], seed) for seed in range(600)])
    assert batch["scored"].shape == (600, 85) and batch["scored"].all()
    assert (batch["inputs"][:, -2:] == [rig.tokenizer["sep"], rig.tokenizer["cls"]]).all()
    assert (np.sort(batch["ranks"]) == [0] * 425 + [*range(1, 88)]).all() and batch["ranks"][:, -2:].all()
    assert np.take_along_axis(batch["ranks"], batch["selected"], 1).all() and batch["targets"].max() < WORDS
    assert (
        abs(
            np.corrcoef(batch["selected"].ravel(), np.take_along_axis(batch["ranks"], batch["selected"], 1).ravel())[
                0, 1
            ]
        )
        < 0.02
    )
    spans = 1 + (np.diff(batch["selected"]) > 1).sum(axis=1).mean()
    assert 85 / spans == pytest.approx(5 / sum(1 / size for size in range(1, 6)), rel=0.1)
    by_tenth = np.bincount(batch["selected"].ravel() // 51)
    assert np.abs(by_tenth / by_tenth.mean() - 1).max() < 0.06


def test_spans_begin_at_words(monkeypatch):
    rig = Rig("plm", "data.seq_len=128", "train.batch_size=50")
    monkeypatch.setattr(type(rig.host._words), "starts", lambda _, ids: ids % 3 == 0)
    batch = rig.batch([[np.arange(126) % WORDS]] * 50)
    assert np.mean(batch["selected"][:, 1:][np.diff(batch["selected"]) > 1] % 3 == 0) > 0.85


def test_full_prediction_scores_all_the_text_of_packed_rows():
    batch = Rig("plm", "objective.rate=1").batch([random_documents([9, 4])])
    assert batch["selected"][0][batch["scored"][0]].tolist() == [*range(9), *range(11, 15)]
    assert np.flatnonzero(batch["types"][0]).tolist() == [10, 16]


def test_a_model_without_two_streams_is_refused():
    with pytest.raises(UserError, match=r"model\.preset=xlnet"):
        tiny_config("plm", "model.preset=bert")
    with pytest.raises(UserError, match=r"attention=splash.*transformer-xl"):
        tiny_config("plm", "model.attention=splash")
