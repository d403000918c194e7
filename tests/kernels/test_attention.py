import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from blankverse.errors import UserError
from blankverse.kernels import triton_call
from blankverse.kernels.attention import xla
from blankverse.kernels.attention.backend import AttentionSpec
from blankverse.kernels.attention.cudnn import MAX_PACKED_DOCUMENTS, Cudnn, CudnnPacked
from blankverse.kernels.attention.dispatch import Backends
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.splash import Splash
from blankverse.kernels.attention.triton_attention import Triton
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.dropout import Dropout
from blankverse.objectives.packing import positions_of
from tests.support import assert_trees_close, make_mesh

SPEC = AttentionSpec("causal", None, 128, 128, 4, 2, 16, "bfloat16")
SCALE, SOFT_CAP, BLOCK = 0.7, 0.8, 4
BACKENDS = {
    "xla": Xla(),
    "splash": Splash(interpret=True),
    "triton": Triton(),
    "cudnn": Cudnn(interpret=True),
    "cudnn-packed": CudnnPacked(interpret=True),
}
CANNOT = {"xla": (), "triton": (), "splash": ("dropout", "bias"), "cudnn": ("dropout", "soft cap")}
CANNOT["cudnn-packed"] = ("dropout", "bias", "prefix", "full window", "soft cap", "block", "block window")
# kind, window, queries, keys, bias
USES = {
    "causal": ("causal", None, 150, 150, False),
    "full": ("full", None, 128, 128, False),
    "causal window": ("causal", 9, 150, 150, False),
    "full window": ("full", 9, 128, 128, False),
    "prefix": ("prefix", None, 150, 150, False),
    "cross": ("full", None, 30, 150, False),
    "bias": ("full", None, 40, 40, True),
    "window in one text": ("causal", 9, 40, 40, False),
    "soft cap": ("causal", None, 40, 40, False),
    "block": ("block", None, 144, 144, False),
    "block window": ("block", 5, 48, 48, False),
}
# The tests have 4 heads and 2 KV heads, and lengths that the shards do not divide.
MESHES = {
    "heads": {"fsdp": 2, "tensor": 2},
    "all-to-all": {"context": 2, "tensor": 2},
    "all-gather": {"context": 3, "tensor": 2},
}
QUICK = {
    ("xla", "dropout", "all-to-all"),
    ("cudnn-packed", "causal window", "all-to-all"),
    ("xla", "dropout", "all-gather"),
    ("xla", "prefix", "all-gather"),
    ("splash", "causal", "all-gather"),
    ("triton", "soft cap", "all-gather"),
    ("cudnn-packed", "window in one text", "all-gather"),
}


def segments(length):
    first = np.repeat([1, 2, 0], [length // 3, length // 2, length - length // 3 - length // 2])
    return np.stack([first, np.ones(length, int)]).astype(np.int32)


def prefixes(length):
    """The first seven tokens of each segment."""
    return positions_of(segments(length)) < 7


def allowed_by_hand(kind, window, query_segments, key_segments):
    in_prefix = prefixes(key_segments.shape[1]) & (kind == "prefix")

    def sees_in_blocks(i, j):
        (is_clean, i), (is_clean_key, j) = (divmod(at, key_segments.shape[1] // 2) for at in (i, j))
        if is_clean:
            return is_clean_key and j // BLOCK <= i // BLOCK, abs(i - j)
        return (j // BLOCK < i // BLOCK if is_clean_key else j // BLOCK == i // BLOCK), abs(i - j)

    def sees(row, i, j):
        fits, distance = (
            sees_in_blocks(i, j) if kind == "block" else (kind == "full" or j <= i or in_prefix[row, j], abs(i - j))
        )
        in_reach = fits and (window is None or distance <= window)
        return in_reach and query_segments[row, i] == key_segments[row, j]

    return np.fromfunction(np.vectorize(sees), (2, query_segments.shape[1], key_segments.shape[1]), dtype=int)


def random_dropout(queries, keys):
    seeds = np.random.default_rng(1).integers(2**32, size=(2, 4, 2), dtype=np.uint32)
    return Dropout.from_seeds(0.25, seeds, queries, keys)


def run(backend, arrays, mask, cotangent, dropout=None, soft_cap=None, mesh=MESHES["heads"]):
    def attend(arrays):
        return backend(
            arrays["query"], arrays["key"], arrays["value"], mask, arrays.get("bias"), dropout, SCALE, soft_cap
        )

    @jax.jit
    def both_ways(arrays):
        output, pull_back = jax.vjp(attend, arrays)
        return output, pull_back(cotangent)[0]

    with jax.set_mesh(make_mesh(**mesh)):
        return jax.device_get(both_ways(arrays))


@pytest.mark.parametrize(
    ("backend", "use", "mesh"),
    [
        pytest.param(*case, marks=() if case[2] == "heads" or case in QUICK else pytest.mark.wide)
        for case in itertools.product(BACKENDS, [*USES, "dropout"], MESHES)
        if case[1] not in CANNOT[case[0]]
    ],
)
def test_each_back_end_matches_pytorch_on_a_mesh_forward_and_backward(backend, use, mesh):
    kind, window, queries, keys, has_bias = USES["bias" if use == "dropout" else use]
    rng = np.random.default_rng(0)
    shapes = {"query": (2, queries, 4, 16), "key": (2, keys, 2, 16), "value": (2, keys, 2, 16)}
    shapes |= {"bias": (4, queries, keys)} if has_bias else {}
    arrays = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    mask = Mask(kind, segments(queries), segments(keys), window, prefixes(keys) if kind == "prefix" else None)
    if "one text" in use:
        mask = Mask(kind, *[np.minimum(segments(keys), 1)] * 2, window, is_packed=False)
    if kind == "block":
        mask = Mask(kind, *[np.tile(segments(keys // 2), 2)] * 2, window, block_size=BLOCK)
    real, soft_cap = mask.query_segments > 0, SOFT_CAP if use == "soft cap" else None
    cotangent = rng.normal(size=shapes["query"]).astype(np.float32) * real[..., None, None]
    dropout = random_dropout(queries, keys) if use == "dropout" else None

    tensors = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays.items()}
    key, value = (tensors[name].repeat_interleave(2, dim=2) for name in ("key", "value"))
    scores = SCALE * torch.einsum("bqhd,bkhd->bhqk", tensors["query"], key) + tensors.get("bias", 0)
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    allowed = torch.tensor(allowed_by_hand(kind, window, mask.query_segments, mask.key_segments))
    weights = scores.masked_fill(~allowed[:, None], -torch.inf).softmax(-1)
    if dropout:
        weights = weights * torch.tensor(np.asarray(dropout(jnp.ones(weights.shape))))
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, value)
    expected.backward(torch.tensor(cotangent))

    output, gradients = run(BACKENDS[backend], arrays, mask, cotangent, dropout, soft_cap, MESHES[mesh])
    np.testing.assert_allclose(output[real], expected.detach().numpy()[real], atol=1e-5)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(gradients[name], tensor.grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("use", "keys_read"),
    [
        ("causal", [37, 75, 112, 150]),
        ("causal window", [37, 9 + 38, 9 + 37, 9 + 38]),
        ("full window", [42 + 9, 9 + 43 + 9, 9 + 43]),
        ("prefix", [150]),
    ],
)
def test_xla_skips_the_blocks_that_the_mask_empties_and_gives_the_same(monkeypatch, use, keys_read):
    kind, window, queries, keys, _ = USES[use]
    rng = np.random.default_rng(0)
    shapes = {"query": (2, queries, 4, 8), "key": (2, keys, 2, 8), "value": (2, keys, 2, 8), "bias": (4, queries, keys)}
    arrays = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    in_prefix = positions_of(segments(keys)) < 70 if kind == "prefix" else None
    mask = Mask(kind, segments(queries), segments(keys), window, in_prefix)
    cotangent = rng.normal(size=shapes["query"]).astype(np.float32)

    whole, expected = run(Xla(), arrays, mask, cotangent, random_dropout(queries, keys))
    monkeypatch.setattr(xla, "_MIN_BLOCK", 35)
    output, gradients = run(Xla(), arrays, mask, cotangent, random_dropout(queries, keys))
    np.testing.assert_allclose(output, whole, atol=1e-5)
    assert_trees_close(gradients, expected, 1e-5)
    program = jax.make_jaxpr(lambda: Xla()(arrays["query"], arrays["key"], arrays["value"], mask, None, None, 1))()
    assert list(map(int, re.findall(r"(\d+)\] = exp ", str(program)))) == keys_read


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_padding_query_with_no_keys_poisons_nothing(backend):
    arrays = {name: np.ones((2, 8, 2, 16), np.float32) for name in ("query", "key", "value")}
    mask = Mask("full", np.zeros((2, 8), np.int32), np.ones((2, 8), np.int32))
    output, gradients = run(BACKENDS[backend], arrays, mask, np.zeros((2, 8, 2, 16), np.float32))
    assert np.isfinite(output).all()
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(("is_packed", "kind"), [(True, "causal"), (False, "causal"), (False, "full")])
def test_cudnn_gets_a_mask_only_where_causality_is_not_enough(monkeypatch, is_packed, kind):
    calls, x, ones = [], jnp.ones((1, 8, 2, 16)), jnp.ones((1, 8), int)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *_, **options: calls.append(options) or x)
    Cudnn(interpret=True)(x, x, x, Mask(kind, ones, ones, is_packed=is_packed), None, None, 1.0)
    assert (calls[0]["mask"] is None) == (kind == "causal" and not is_packed)


def test_packed_cudnn_is_right_for_too_many_documents_and_for_one_that_a_side_lacks():
    rng, length = np.random.default_rng(0), 2 * MAX_PACKED_DOCUMENTS + 2
    arrays = {name: rng.normal(size=(2, length, 2, 16)).astype(np.float32) for name in ("query", "key", "value")}
    queries, keys = (np.stack([np.arange(length) // 2 + 1, np.repeat(ids, 22)]) for ids in ([1, 3, 0], [1, 2, 3]))
    cotangent = rng.normal(size=(2, length, 2, 16)).astype(np.float32) * (queries > 0)[..., None, None]
    (output, actual), (right, expected) = (
        run(BACKENDS[name], arrays, Mask("full", queries, keys), cotangent) for name in ("cudnn-packed", "xla")
    )
    np.testing.assert_allclose(output[queries > 0], right[queries > 0], atol=1e-5)
    assert_trees_close(actual, expected, 1e-5)


@pytest.mark.parametrize("backend", ["triton", "cudnn-packed"])
def test_segments_may_come_in_any_order_and_have_gaps(backend):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(2, 150, 2, 16)).astype(np.float32) for name in ("query", "key", "value")}
    ids = np.stack([np.repeat([3, 0, 1, 3, 2], 30), np.repeat([0, 2, 0, 2, 1], 30)])
    cotangent = rng.normal(size=(2, 150, 2, 16)).astype(np.float32) * (ids > 0)[..., None, None]
    (output, actual), (right, expected) = (
        run(BACKENDS[name], arrays, Mask("full", ids, ids), cotangent) for name in (backend, "xla")
    )
    np.testing.assert_allclose(output[ids > 0], right[ids > 0], atol=1e-5)
    assert_trees_close(actual, expected, 1e-5)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(triton_call, "is_interpreted", lambda: False)


@pytest.mark.parametrize(
    ("platform", "change", "backend", "reason"),
    [
        ("cpu", {}, "xla", "default on a CPU"),
        ("tpu", {}, "splash", "default on a TPU"),
        ("tpu", {"has_bias": True}, "xla", "splash takes no additive bias"),
        ("tpu", {"dropout": 0.1}, "xla", "model.attention_dropout"),
        ("gpu", {"has_bias": True}, "cudnn", "default on a GPU"),
        ("gpu", {"dtype": "float32"}, "xla", "triton needs jax-triton.*bfloat16 only"),
        ("gpu", {"head_size": 12}, "xla", "multiple of 8"),
        ("gpu", {"queries": 29}, "xla", "even lengths"),
    ],
)
@pytest.mark.usefixtures("without_triton")
def test_the_default_choice_and_its_reason(platform, change, backend, reason):
    choice = Backends("auto", platform).default(dataclasses.replace(SPEC, **change))
    assert choice.backend.name == backend
    assert re.search(reason, choice.reason)


@pytest.mark.parametrize(
    ("backends", "change"),
    [
        (Backends("splash", "cpu"), {}),
        (Backends("cudnn", "tpu"), {}),
        (Backends("triton", "cpu"), {}),
        (Backends("triton", "gpu"), {}),
        (Backends("splash", "tpu"), {"has_bias": True}),
        (Backends("cudnn-packed", "gpu"), {"kind": "full", "window": 4}),
        (Backends("cudnn-packed", "gpu", compute_capability=80), {}),
        (Backends("cudnn", "gpu", compute_capability=80), {"head_size": 256}),
    ],
)
@pytest.mark.usefixtures("without_triton")
def test_a_back_end_asked_for_by_name_never_falls_back(backends, change):
    with pytest.raises(UserError, match=f"model.attention={backends.requested} "):
        backends.default(dataclasses.replace(SPEC, **change))
