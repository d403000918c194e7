"""Our use of JAX's private cuDNN primitives, held to what its own functions lower to. Nothing here runs cuDNN."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from blankverse.kernels.attention import cudnn
from blankverse.kernels.attention.cudnn import Cudnn, CudnnPacked
from blankverse.kernels.attention.masks import Mask

SEGMENTS = np.array([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1]], np.int32)
QUERY, KEY = np.ones((2, 6, 4, 8), jnp.bfloat16), np.ones((2, 6, 2, 8), jnp.bfloat16)
BIAS = np.ones((4, 6, 6), np.float32)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """JAX's own function asks the device what it can do, and wraps its primitives for the partitioner."""
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(fused._dot_product_attention_fwd_p_wrapper, "bind", fused._dot_product_attention_fwd_impl)
    monkeypatch.setattr(fused._dot_product_attention_bwd_p_wrapper, "bind", fused._dot_product_attention_bwd_impl)


def cudnn_calls(attend, *arrays):
    """Each call's name, configuration and types, forward and backward."""
    both_ways = jax.jit(lambda *arrays: jax.vjp(attend, *arrays)[1](arrays[0]))
    program = both_ways.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r'custom_call @"?(__cudnn[\w$]+)"?\(.*?\) (.*) -> (.*)', program)


def test_a_causal_window_lowers_as_the_public_function_does():
    mask = Mask("causal", SEGMENTS, SEGMENTS, window=3, is_packed=False)
    options = {"scale": 0.5, "is_causal": True, "local_window_size": (3, 0), "implementation": "cudnn"}
    ours = cudnn_calls(lambda *x: Cudnn()(*x, mask, None, None, 0.5), QUERY, KEY, KEY)
    assert len(ours) == 2 and ours == cudnn_calls(
        lambda *x: jax.nn.dot_product_attention(*x, **options), QUERY, KEY, KEY
    )


def test_a_bias_beside_a_mask_lowers_as_the_public_function_does():
    mask = Mask("full", SEGMENTS, SEGMENTS)

    def public(query, key, value, bias):
        options = {"mask": mask.dense()[:, None], "scale": 0.5, "implementation": "cudnn"}
        return jax.nn.dot_product_attention(query, key, value, bias[None].astype(query.dtype), **options)

    ours = cudnn_calls(lambda q, k, v, bias: Cudnn()(q, k, v, mask, bias, None, 0.5), QUERY, KEY, KEY, BIAS)
    assert len(ours) == 2 and ours == cudnn_calls(public, QUERY, KEY, KEY, BIAS)


def test_a_mask_alone_gets_no_gradient():
    mask = Mask("full", SEGMENTS, SEGMENTS)
    forward, backward = cudnn_calls(lambda *x: Cudnn()(*x, mask, None, None, 1.0), QUERY, KEY, KEY)
    assert "2x1x6x6xbf16" in forward[1] and "2x1x6x6xbf16" in backward[1]
    assert "6x6" not in backward[2]


def test_packed_rows_lower_as_jaxs_own_function_does():
    mask, spans = Mask("causal", SEGMENTS, SEGMENTS), cudnn._find_spans(SEGMENTS)

    def theirs(*arrays):
        places = {"q_seqlen": spans.lengths, "kv_seqlen": spans.lengths}
        places |= {"q_offsets": spans.offsets, "kv_offsets": spans.offsets}
        return fused.dot_product_attention(*arrays, **places, scale=0.5, mask_type=fused.MaskType.PADDING_CAUSAL)

    ours = cudnn_calls(lambda *x: CudnnPacked()._packed(0.5, *x, mask), QUERY, QUERY, QUERY)
    assert len(ours) == 2 and ours == cudnn_calls(theirs, QUERY, QUERY, QUERY)


def test_jax_turns_our_spans_into_the_addresses_of_each_document(monkeypatch):
    def primitive(query, key, value, bias, *spans_and_more, **_):
        handed.extend([key.shape[2] * key.shape[3], *spans_and_more[:4]])
        return [query]

    handed = []
    monkeypatch.setattr(fused._dot_product_attention_fwd_p, "bind", primitive)
    CudnnPacked()._packed(1.0, QUERY, KEY, KEY, Mask("causal", SEGMENTS, SEGMENTS))
    key_stride, *arrays = handed
    lengths, starts = [2, 3, 6, 0], np.array([0, 2, 6, 12])
    expected = [lengths, lengths, (32 * starts).tolist(), (key_stride * starts).tolist()]
    assert [array.ravel()[:4].tolist() for array in arrays] == expected
