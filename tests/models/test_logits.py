import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from blankverse.models.logits import Logits
from tests.support import Rig, make_mesh

VOCAB, PADDED = 201, 256


def mesh_of(data, fsdp, tensor, context=1):
    return make_mesh(data=data, fsdp=fsdp, context=context, tensor=tensor)


@pytest.mark.parametrize(
    ("shape", "chunk"), [((1, 1, 1), 1000), ((1, 1, 1), 5), ((2, 2, 2), 4), ((1, 2, 2, 2), 4), ((1, 1, 4), 9)]
)
def test_the_loss_and_its_gradients_match_pytorch(shape, chunk):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(np.float32) for size in ((4, 7, 16), (PADDED, 16), (PADDED,))]
    targets, weights = rng.integers(0, VOCAB, (4, 7)), rng.choice([0.0, 0.5, 1.0], (4, 7)).astype(np.float32)
    hidden, table, bias = tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    logits = (hidden @ table.T + bias)[..., :VOCAB]
    targets[0] = logits[0].argmax(-1)
    nll = torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.tensor(targets), reduction="none")
    penalty = 0.01 * logits.logsumexp(-1) ** 2
    expected = ((nll + penalty) * torch.tensor(weights)).sum()
    (expected / 3).backward()

    def loss(*arrays):
        sums = Logits(*arrays, VOCAB, chunk).cross_entropy(targets, weights, z_loss=0.01)
        return sums.loss / 3, sums

    with jax.set_mesh(mesh_of(*shape)):
        gradients, sums = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*arrays)

    assert float(sums.loss) == pytest.approx(expected.item(), rel=1e-5)
    assert float(sums.z_loss) == pytest.approx((penalty.detach().numpy() * weights).sum(), rel=1e-5)
    assert float(sums.correct) == ((logits.argmax(-1).numpy() == targets) * weights).sum() > 0
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)


@pytest.mark.parametrize("objective", ["causal", "mlm", "rtd", "span"])
def test_no_array_of_the_step_holds_more_logits_than_a_chunk(objective):
    rig = Rig(objective, "model.loss_chunk=16", "model.width=8", "model.heads=2", "model.ffn_width=8")
    vocab = rig.steps.abstract_model.param_specs["backbone.embeddings.tokens"].shape[0]
    shapes = [
        tuple(map(int, found.split("x")[:-1]))
        for found in re.findall(r"tensor<((?:\d+x)+)f32>", rig.steps.lowered_update.as_text())
    ]
    logits = [np.prod(shape) // vocab for shape in shapes if shape[-1] == vocab and 32 not in shape[:-1]]
    assert 8 < max(logits) <= 16
    assert not [shape for shape in shapes if shape[-1] == vocab and np.prod(shape[:-1]) > 16]


def test_samples_follow_the_softmax_and_depend_on_neither_mesh_nor_chunk():
    bias = np.full(PADDED, -20, np.float32)
    bias[[3, 100, 130, 200]] = np.log([0.1, 0.2, 0.3, 0.4])
    bias[VOCAB:] = 50  # Padding, which must never be drawn.
    keys = jax.random.split(jax.random.key(0), 40)

    def sample(shape, chunk):
        logits = Logits(jnp.zeros((40, 500, 4)), jnp.zeros((PADDED, 4)), bias, VOCAB, chunk)
        with jax.set_mesh(mesh_of(*shape)):
            return np.asarray(jax.jit(logits.sample)(keys))

    samples = sample((1, 1, 1), 4000)
    shares = np.bincount(samples.ravel(), minlength=PADDED) / samples.size
    np.testing.assert_allclose(shares[[3, 100, 130, 200]], [0.1, 0.2, 0.3, 0.4], atol=0.012)
    assert samples.max() < VOCAB
    np.testing.assert_array_equal(sample((1, 2, 2), 300), samples)
