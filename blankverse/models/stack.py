"""A stack of Transformer blocks, scanned or unrolled, with optional activation checkpointing."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from blankverse.configs.equivalence import shortest_cycle
from blankverse.configs.model import ModelConfig
from blankverse.kernels.attention.masks import Mask, MaskKind
from blankverse.kernels.elementwise import barrier
from blankverse.models.auxiliary import Auxiliary
from blankverse.models.block import AttentionInputs, Block, LayerIndex
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.layer_plan import AttentionPattern, LayerPlan, layer_groups, plan_layers
from blankverse.models.layers import Hidden, Linear, Norm
from blankverse.models.parameters import get_spec, stack_layers
from blankverse.models.positions import RelativeBias, RopeCache, rope_cache

_policies = jax.checkpoint_policies
_REMAT_POLICIES: dict[str, Callable[..., bool]] = {
    "full": _policies.save_only_these_names("routing"),
    "attention": _policies.save_only_these_names("routing", "attention"),
    "products": _policies.save_from_both_policies(
        _policies.save_only_these_names("routing", "attention", "products"), _policies.dots_with_no_batch_dims_saveable
    ),
}

InputsByPattern = Callable[[AttentionPattern], AttentionInputs]


class Stack(nnx.Module):
    """A list of layer groups between an optional input projection and an optional final norm.

    A group's parameters are stacked along a leading axis whether or not they are scanned, so scanned and unrolled runs
    share checkpoints.
    """

    block_class: ClassVar[type[Block]] = Block

    def __init__(self, config: ModelConfig, depth: int, *, causal: bool, cross_attention: bool = False) -> None:
        self.config, self.depth, self.causal = config, depth, causal
        shape = (config.embedding_size, config.width)
        self.projection = Linear(config, shape, (None, "embed")) if config.projects_embeddings else None
        self.relative_bias = RelativeBias(config, causal=causal) if config.positions == "relative" else None
        groups, first_layer = layer_groups(config, depth), 0
        for group in groups:
            block = self.block_class(group.config, depth, cross_attention=cross_attention)
            setattr(self, group.name, stack_layers(block, 1 if config.shared_layers else group.size, first_layer))
            first_layer += group.size
        self.plan = plan_layers(config, groups, causal=causal)
        self.final_norm = Norm(config, config.width) if config.norm_position != "post" else None

    def __call__(self, x: Hidden, tokens: Tokens, context: Context, cross: AttentionInputs | None = None) -> Hidden:
        return self.finalize(self.run(self.project(x), tokens, context, slice(None), cross), context)

    def hidden_states(self, x: Hidden, tokens: Tokens, context: Context) -> list[Hidden]:
        """Return the first block's input and each block's output. The last has been through the final norm."""
        states = [self.project(x)]
        for layer in range(self.depth):
            states.append(self.run(states[-1], tokens, context, slice(layer, layer + 1)))
        return [*states[:-1], self.finalize(states[-1], context)]

    def project(self, x: Hidden) -> Hidden:
        """Map embeddings to the first block's input."""
        return x if self.projection is None else self.projection(x)

    def finalize(self, x: Hidden, context: Context) -> Hidden:
        """Map the last block's output to the stack's."""
        return x if self.final_norm is None else context.dropout(self.final_norm(x), self.config.ffn_dropout, "output")

    def run(
        self, x: Hidden, tokens: Tokens, context: Context, layers: slice, cross: AttentionInputs | None = None
    ) -> Hidden:
        """Apply a range of the blocks, without `project` or `finalize`."""
        return self.run_layers(x, self.plan[layers], self.attention_inputs(tokens, context), cross, context)

    def attention_inputs(self, tokens: Tokens, context: Context) -> InputsByPattern:
        """Return a function that builds the inputs of self-attention, once for each pattern."""
        kind: MaskKind = "full" if not self.causal else "causal" if tokens.in_prefix is None else "prefix"
        bias = None if self.relative_bias is None else self.relative_bias(tokens.segments.shape[1])

        @functools.cache
        def build(pattern: AttentionPattern) -> AttentionInputs:
            mask = Mask(kind, tokens.segments, tokens.segments, pattern.window, tokens.in_prefix, context.is_packed)
            return AttentionInputs(mask, self.rope(pattern, tokens.positions), bias)

        return build

    def rope(self, pattern: AttentionPattern, positions: Int[Array, "batch length"]) -> RopeCache | None:
        if pattern.rope_theta is None:
            return None
        config = self.config if pattern.is_rope_scaled else self.config.model_copy(update={"rope_scaling": "none"})
        return rope_cache(positions, config, pattern.rope_theta)

    def run_layers(
        self,
        x: Hidden,
        layers: Sequence[LayerPlan],
        inputs_for: InputsByPattern,
        cross: AttentionInputs | None,
        context: Context,
    ) -> Hidden:
        """Apply consecutive layers of the plan, and pass their auxiliary outputs to the context's collector."""
        for name, members in itertools.groupby(layers, lambda layer: layer.group):
            plans = list(members)
            cycle = [inputs_for(pattern) for pattern in shortest_cycle([plan.attention for plan in plans])]
            x, auxiliaries = _run_group(getattr(self, name), plans, x, cycle, cross, context)
            if context.collector is not None:
                by_layer = {plan.number: auxiliary for plan, auxiliary in zip(plans, auxiliaries, strict=True)}
                context.collector.add(by_layer, context.scopes)
        return x

    def flops(self, length: int, memory_length: int = 0) -> float:
        """Count the matmul FLOPs of one row's forward pass. Causal attention counts half, and idle experts nothing.

        Args:
            length: The positions in a row.
            memory_length: The positions that cross-attention attends to, if there is any.
        """
        products = 0.0 if self.projection is None else length * self.config.embedding_size * self.config.width
        for layer in self.plan:
            config = getattr(self, layer.group).config
            queries, keys = config.heads * config.head_size, config.num_kv_heads * config.head_size
            reach = min(length, 2 * (layer.attention.window or length) + 1)
            ffn = (2 + config.gated) * config.active_ffn_size + (config.experts or 0)
            products += length * config.width * (2 * queries + 2 * keys + ffn)
            products += 2 * length * queries * (reach / 2 if self.causal else reach)
            if memory_length:
                products += 2 * config.width * (length * queries + memory_length * keys)
                products += 2 * length * memory_length * queries
        return 2 * products


def _run_group(
    blocks: Block,
    plans: Sequence[LayerPlan],
    x: Hidden,
    cycle: Sequence[AttentionInputs],
    cross: AttentionInputs | None,
    context: Context,
) -> tuple[Hidden, list[Auxiliary]]:
    """Apply consecutive layers of one group, whose attention inputs repeat as in `cycle`.

    A kernel's mask is static, so the scan runs over whole cycles, and any remaining layers are unrolled.
    """
    config = blocks.config
    is_unrolled = not config.scan  # Training resolves `auto`. Elsewhere it scans, and nothing is recomputed.
    # Shared weights add up a gradient from every layer, which must be done in float32.
    if is_unrolled and not config.shared_layers:
        blocks = _cast_matrices(blocks, x.dtype)
    weights, structure = jax.tree.flatten(blocks)
    shared = [weight[0] for weight in weights] if config.shared_layers else []
    weights = [] if shared else [weight[plans[0].slot : plans[-1].slot + 1] for weight in weights]
    indices = np.array([plan.number for plan in plans])

    def apply(
        inputs: AttentionInputs, x: Hidden, index: LayerIndex, weights: Sequence[Array], *, in_scan: bool = False
    ) -> tuple[Hidden, Auxiliary]:
        def block(x: Hidden, weights: Sequence[Array]) -> tuple[Hidden, Auxiliary]:
            return jax.tree.unflatten(structure, shared or weights)(x, inputs, cross, index, context.within(index))

        if config.remat not in _REMAT_POLICIES:
            return block(x, weights)
        # Only outside a scan could common-subexpression elimination undo the recomputation.
        return jax.checkpoint(block, policy=_REMAT_POLICIES[config.remat], prevent_cse=not in_scan)(x, weights)

    def unroll(x: Hidden, indices: Iterable[LayerIndex], stacked: Sequence[Array]) -> tuple[Hidden, list[Auxiliary]]:
        # The gradient of `unstack` is one concatenation; that of indexing is a padded copy for each layer.
        layers = list(zip(indices, *map(jnp.unstack, stacked), strict=True))
        layer_weights, auxiliaries = [layer[1:] for layer in layers], []
        for at, (inputs, (index, *_)) in enumerate(zip(itertools.cycle(cycle), layers)):
            x, layer_weights[at + 1 : at + 2] = _gradient_barrier((x, layer_weights[at + 1 : at + 2]))
            x, auxiliary = apply(inputs, x, index, layer_weights[at])
            auxiliaries.append(auxiliary)
        return x, auxiliaries

    if is_unrolled:
        return unroll(x, indices, _gradient_barrier(weights))
    if len(cycle) == 1:
        layers: Any = (indices, weights)
        x, stacked = jax.lax.scan(lambda x, layer: apply(cycle[0], x, *layer, in_scan=True), x, layers)
        return x, _unstack(stacked, len(plans))
    repeats = len(plans) // len(cycle)
    scanned, rest = zip(*(jnp.split(array, [repeats * len(cycle)]) for array in (indices, *weights)), strict=True)
    cycles = [array.reshape(repeats, len(cycle), *array.shape[1:]) for array in scanned]
    x, by_cycle = jax.lax.scan(lambda x, one: unroll(x, one[0], one[1:]), x, cycles)
    x, last = unroll(x, indices[repeats * len(cycle) :], rest[1:])
    return x, [*itertools.chain.from_iterable(_unstack(by_cycle, repeats)), *last]


def _unstack(tree: Any, count: int) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, [leaf[at] for leaf in leaves]) for at in range(count)]


def _cast_matrices(blocks: Block, dtype: DTypeLike) -> Block:
    """Cast a group's matrices once, so that their gradients are stacked in the compute dtype too."""

    def cast(param: nnx.Param) -> nnx.Param:
        return jax.tree.map(lambda value: value.astype(dtype), param) if get_spec(param).role == "matrix" else param

    return jax.tree.map(cast, blocks, is_leaf=lambda node: isinstance(node, nnx.Param))


@jax.custom_vjp
def _gradient_barrier(values: Any) -> Any:
    """Return the values. In the backward pass, none of their gradients is used until all are computed.

    Only the optimizer needs a weight's gradient, so XLA would put those matmuls off to the end of an unrolled stack,
    and keep their operands until then. Each layer's are due one layer later, which lets their collectives overlap.
    """
    return values


_gradient_barrier.defvjp(lambda values: (values, None), lambda _, gradients: (barrier(gradients),))
