"""cuDNN's flash attention as a differentiable function of one device's arrays.

It binds the primitives under `jax.nn.dot_product_attention`, which live in a private module, because the public call
has no packed layout, hides its softmax statistics from remat policies, and up to JAX 0.11.0 computes a
[batch, heads, queries, keys] gradient for a Boolean mask. A test checks the lowered calls against the public API's.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from blankverse.kernels.attention.backend import Bias, Keys, Queries
from blankverse.kernels.attention.masks import Mask

_bind_forward: Any = fused._dot_product_attention_fwd_impl
_bind_backward: Any = fused._dot_product_attention_bwd_impl

_MASKED_LOGIT = -(2.0**41)  # JAX's value: cuDNN mishandles differences of more negative ones.


class DocumentSpans(NamedTuple):
    """The positions of each row's documents. Unused entries are -1."""

    lengths: Int[Array, "batch documents"]
    offsets: Int[Array, "batch documents+1"]


class CudnnOptions(NamedTuple):
    scale: float
    is_causal: bool
    window: int | None
    """How many earlier keys a query attends to. cuDNN cannot combine a window with a mask or a bias."""


class CudnnInputs(NamedTuple):
    query: Queries
    key: Keys
    value: Keys
    bias: Bias | None = None
    mask: Mask | None = None
    """The mask, which is passed to cuDNN as a dense additive bias."""
    spans: tuple[DocumentSpans, DocumentSpans] | None = None
    """The documents of the queries and of the keys, for the packed layout."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cudnn_attention(options: CudnnOptions, inputs: CudnnInputs) -> Queries:
    return _bind_forward(*_operands(inputs), **_parameters(options, inputs), is_training=False)[0]


def _forward(options: CudnnOptions, inputs: CudnnInputs) -> tuple[Queries, tuple[CudnnInputs, Array, Array]]:
    results = _bind_forward(*_operands(inputs), **_parameters(options, inputs), is_training=True)
    output, statistics = (checkpoint_name(x, "attention") for x in results)
    return output, (inputs, output, statistics)


def _backward(
    options: CudnnOptions, residuals: tuple[CudnnInputs, Array, Array], d_output: Queries
) -> tuple[CudnnInputs]:
    inputs, output, statistics = residuals
    gradients = _bind_backward(*_operands(inputs), statistics, output, d_output, **_parameters(options, inputs))
    d_bias = None if inputs.bias is None else gradients[3].sum(0, dtype=jnp.float32).astype(inputs.bias.dtype)
    return (CudnnInputs(gradients[0], gradients[1], gradients[2], d_bias),)


cudnn_attention.defvjp(_forward, _backward)


def _operands(inputs: CudnnInputs) -> tuple[Array, ...]:
    dtype = inputs.query.dtype
    absent = additive = jnp.zeros(0, dtype)
    if inputs.bias is not None:
        additive = inputs.bias[None].astype(dtype)
    if inputs.mask is not None:
        allowed = jnp.zeros((), dtype) if inputs.bias is None else additive
        additive = jnp.where(inputs.mask.dense()[:, None], allowed, _MASKED_LOGIT)
    spans = (absent,) * 4
    if inputs.spans is not None:
        queries, keys = inputs.spans
        spans = queries.lengths, keys.lengths, queries.offsets, keys.offsets
    return inputs.query, inputs.key, inputs.value, additive, *spans, absent, absent


def _parameters(options: CudnnOptions, inputs: CudnnInputs) -> dict[str, Any]:
    if inputs.spans is None:
        mask_type = fused.MaskType.CAUSAL if options.is_causal else fused.MaskType.NO_MASK
    else:
        mask_type = fused.MaskType.PADDING_CAUSAL if options.is_causal else fused.MaskType.PADDING
    has_bias_gradient = inputs.bias is not None
    return {
        "scale": options.scale,
        "seed": 42,  # JAX's default. Only cuDNN's own dropout reads it.
        "dropout_rate": 0.0,
        "variadic_args": (has_bias_gradient or inputs.mask is not None, has_bias_gradient),
        "mask_type": mask_type,
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": None if options.window is None else options.window + 1,
    }
