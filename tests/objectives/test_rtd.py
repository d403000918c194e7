import math

import jax
import numpy as np
import pytest

import blankverse
from blankverse.models.context import Context
from blankverse.objectives.masked.device import RtdDevice, generator_config
from tests.support import Rig, random_documents, random_params, uneven_rows

RIG = Rig("rtd")


def zero_params():
    return jax.tree.map(np.zeros_like, random_params(RIG.steps.abstract_model))


def test_selected_tokens_are_masked_or_stay():
    rig = Rig("rtd", "data.seq_len=128", "train.batch_size=3000")
    batch = rig.loader(random_documents([5000])).batch(1).arrays
    shown = np.take_along_axis(batch["inputs"], batch["selected"], 1)[batch["scored"]]
    masked = shown == rig.tokenizer["mask"]
    assert masked.mean() == pytest.approx(0.85, abs=0.005)
    np.testing.assert_array_equal(shown[~masked], batch["targets"][batch["scored"]][~masked])


def test_uniform_loss_is_log_vocabulary_plus_fifty_log_two():
    figures = RIG.evaluate(zero_params(), RIG.batch(uneven_rows(RIG)))
    assert figures["loss"] == pytest.approx(math.log(len(RIG.tokenizer)) + 50 * math.log(2), abs=1e-4)


def test_a_correct_sample_counts_as_original():
    params = zero_params()
    params["generator.head.bias"][5] = 100  # A generator that always says word 5.
    right, wrong = (RIG.evaluate(params, RIG.batch([[np.full(30, word)]])) for word in (5, 6))
    assert right["replaced_share"] == 0
    assert wrong["replaced_share"] == 5 / 32


def test_the_discriminator_reads_samples_and_is_scored_on_every_real_position(monkeypatch):
    params, batch = zero_params(), RIG.batch([[np.full(30, 5)]] * 7 + [[np.full(4, 5)]])
    params["generator.head.bias"][[5, 6]] = 100.1, 100  # An argmax would never say 6.

    def discriminate(self, tokens, context):
        seen.append(np.asarray(tokens.ids))
        return np.full(tokens.ids.shape, 2.0)

    seen = []
    monkeypatch.setattr(RtdDevice, "logits", discriminate)
    model = RIG.steps.abstract_model.bind(jax.device_put(params))
    losses = model.losses(jax.device_put(batch), Context(row_keys=batch["row_keys"]))

    (ids,), real = seen, batch["segments"] > 0
    assert set(ids[real]) == {5, 6, RIG.tokenizer["cls"], RIG.tokenizer["sep"]}
    rows, columns = np.nonzero(ids == 6)
    assert all(column in batch["selected"][row] for row, column in zip(rows, columns, strict=True))
    expected = len(rows) * math.log1p(math.exp(-2)) + (real.sum() - len(rows)) * math.log1p(math.exp(2))
    assert losses.terms["discriminator"] == pytest.approx(expected, rel=1e-5)


def test_the_discriminators_loss_reaches_the_shared_embeddings_but_not_the_generator():
    abstract_model, batch = RIG.steps.abstract_model, RIG.batch(uneven_rows(RIG))

    def term(params, name):
        return abstract_model.bind(params).losses(batch, Context(row_keys=batch["row_keys"])).terms[name]

    both = jax.jit(lambda params: [jax.grad(term)(params, name) for name in ("discriminator", "generator")])
    discriminator, generator = both(random_params(abstract_model))
    for name in abstract_model.param_specs:
        if name.startswith("backbone.embeddings"):
            assert discriminator[name].any() and generator[name].any(), name
        else:
            assert not (discriminator if name.startswith("generator") else generator)[name].any(), name


def test_disentangled_the_discriminator_trains_offsets_in_place_of_the_embeddings():
    batch = RIG.batch(uneven_rows(RIG))
    tied, apart = RIG.steps.abstract_model, Rig("disentangled rtd").steps.abstract_model
    params = random_params(tied)
    offsets = {name: np.zeros(one.shape, np.float32) for name, one in apart.param_specs.items() if name not in params}

    def gradient(abstract_model, params):
        context = Context(row_keys=batch["row_keys"])
        return jax.jit(jax.grad(lambda p: abstract_model.bind(p).losses(batch, context).terms["discriminator"]))(params)

    expected, actual = gradient(tied, params), gradient(apart, params | offsets)
    assert len(offsets) == 5 and not any(
        apart.param_specs[name].std or apart.param_specs[name].mean for name in offsets
    )
    for name in offsets:
        shared = name.replace("offsets", "backbone.embeddings")
        assert not actual[shared].any()
        np.testing.assert_allclose(actual[name], expected[shared], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "size", "expected"),
    [
        ([], 0.3333, (256, 4, 1024, 768)),
        (["model.width=256", "model.heads=4", "model.embedding_width=128"], 0.25, (64, 1, 256, 128)),
    ],
    ids=["base", "small"],
)
def test_the_generator_has_electras_shape(settings, size, expected):
    generator = generator_config(blankverse.load_config("electra-base", settings).model, size)
    assert (generator.width, generator.heads, generator.ffn_size, generator.embedding_size) == expected
    assert (generator.layers, generator.head_size) == (12, 64)
