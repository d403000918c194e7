import math
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from tests.support import Rig, random_documents, random_params, uneven_rows

RIG = Rig("causal", "data.seq_len=8", "train.batch_size=1")


def test_a_row_by_hand():
    bos, eos, pad = (RIG.tokenizer[role] for role in ("bos", "eos", "pad"))
    batch = RIG.batch([[[5, 6, 7], [8, 9]]])
    assert batch["inputs"].tolist() == [[bos, 5, 6, 7, bos, 8, 9, pad]]
    assert batch["targets"].tolist() == [[5, 6, 7, eos, 8, 9, eos, pad]]
    assert batch["segments"].tolist() == [[1, 1, 1, 1, 2, 2, 2, 0]]
    assert batch["positions"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 0]]


@given(st.lists(st.integers(1, 44), min_size=1, max_size=8))
def test_an_epoch_predicts_every_token_once_from_the_one_before_it(lengths):
    documents = random_documents(lengths)
    loader, seen = RIG.loader(documents), Counter()
    for step in range(1, len(loader.train_rows[""]) + 1):
        batch = loader.batch(step).arrays
        real = batch["segments"] > 0
        seen.update(zip(batch["inputs"][real], batch["targets"][real], strict=True))
    bos, eos = RIG.tokenizer["bos"], RIG.tokenizer["eos"]
    assert seen == Counter(pair for text in documents for pair in zip([bos, *text], [*text, eos], strict=True))


def test_uniform_perplexity_is_the_vocabulary_size_without_its_padding():
    rig = Rig("causal")
    zeros = jax.tree.map(np.zeros_like, random_params(rig.steps.abstract_model))
    assert len(rig.tokenizer) % 128
    assert math.exp(rig.evaluate(zeros, rig.batch(uneven_rows(rig)))["loss"]) == pytest.approx(
        len(rig.tokenizer), rel=1e-5
    )


def test_editing_a_token_leaves_earlier_logits_alone():
    ids = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 9, 6, 7, 8]])
    tokens = Tokens(ids, np.ones_like(ids), np.tile(np.arange(8), (2, 1)))
    abstract_model = RIG.steps.abstract_model
    original, edited = jax.jit(lambda p: abstract_model.bind(p).logits(tokens, context=Context()))(
        random_params(abstract_model)
    )
    changed = np.abs(np.asarray(original - edited)).max(-1) > 0
    assert changed.tolist() == [False] * 4 + [True] * 4


def test_a_packed_document_scores_as_it_does_alone():
    rig = Rig("causal")
    params, (first, second) = random_params(rig.steps.abstract_model), random_documents([9, 15])
    packed, apart = (rig.evaluate(params, rig.batch(rows)) for rows in ([[first, second]], [[first], [second]]))
    assert packed["loss"] == pytest.approx(apart["loss"], abs=1e-5)
