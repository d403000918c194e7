"""What only the Triton kernel has: block schedules, several ranges, soft caps, and its compiled form."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blankverse.kernels.attention.key_ranges import KeyRanges
from blankverse.kernels.attention.masks import Mask
from blankverse.kernels.attention.triton_attention import TILING_NAMES, Triton
from blankverse.kernels.dropout import Dropout
from blankverse.objectives.packing import positions_of


def visible(ranges):
    """[batch, ranges, queries, keys]"""
    query_segments, key_segments, starts, stops = map(np.asarray, ranges)
    keys = np.arange(key_segments.shape[1])
    same = query_segments[:, None, :, None] == key_segments[:, None, None]
    return same & (starts[..., None] <= keys) & (keys < stops[..., None])


@st.composite
def masks(draw, length=32):
    runs = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(1, length)), min_size=1, max_size=6))
    kind = draw(st.sampled_from(["full", "causal", "prefix"]))
    # Only a prefix needs each segment to be contiguous.
    ids = [at + 1 if kind == "prefix" and segment else segment for at, (segment, _) in enumerate(runs)]
    segments = np.pad(np.repeat(ids, [size for _, size in runs]), (0, length))[None, :length].astype(np.int32)
    in_prefix = positions_of(segments) < draw(st.integers(0, length)) if kind == "prefix" else None
    return Mask(kind, segments, segments, draw(st.sampled_from([None, 5])), in_prefix)


@jax.jit
def ranges_and_schedules(mask):
    ranges = KeyRanges.from_mask(mask)
    return ranges, ranges.schedule(4, 8), ranges.schedule(4, 8, by_keys=True)


@given(masks())
@settings(max_examples=200)
def test_ranges_give_the_dense_mask_and_the_schedule_misses_nothing(mask):
    ranges, by_queries, by_keys = jax.device_get(ranges_and_schedules(mask))
    allowed = visible(ranges)[0, 0]
    np.testing.assert_array_equal(allowed, np.asarray(mask.dense())[0] & (mask.query_segments[0] > 0)[:, None])
    tiles = allowed.reshape(8, 4, 4, 8).transpose(0, 2, 1, 3)
    for schedule, own_tiles in ((by_queries, tiles), (by_keys, tiles.swapaxes(0, 1))):
        for (start, full_start, full_stop, stop), line in zip(schedule[0, 0], own_tiles, strict=True):
            assert start <= full_start <= full_stop <= stop
            assert not line[:start].any() and not line[stop:].any() and line[full_start:full_stop].all()


@pytest.mark.parametrize(
    ("kind", "window", "documents", "visited", "unmasked"),
    [("causal", None, 1, 16 * 17 // 2, 16 * 15 // 2), ("full", None, 4, 64, 64), ("full", 64, 1, 16 + 2 * 15, 16)],
)
def test_the_schedule_visits_only_the_blocks_that_the_mask_reaches(kind, window, documents, visited, unmasked):
    segments = 1 + np.arange(1024)[None] * documents // 1024
    for by_keys in (False, True):
        schedule = KeyRanges.from_mask(Mask(kind, segments, segments, window)).schedule(64, 64, by_keys=by_keys)
        start, full_start, full_stop, stop = schedule[0, 0].T
        assert ((stop - start).sum(), (full_stop - full_start).sum()) == (visited, unmasked)


def assert_matches_dense(backend, ranges, heads, size, *, has_bias=False, rate=0.0, soft_cap=None, dtype=np.float32):
    rng, (batch, queries), keys = np.random.default_rng(0), ranges.query_segments.shape, ranges.key_segments.shape[1]
    shapes = [(batch, queries, heads, size), (batch, keys, 1, size), (batch, keys, 1, size), (heads, queries, keys)]
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes[: 3 + has_bias]]
    d_output, seeds = rng.normal(size=shapes[0]).astype(dtype), rng.integers(2**32, size=(batch, heads, 2))
    dropout = Dropout.from_seeds(rate, seeds.astype(np.uint32), queries, keys) if rate else None

    @jax.jit
    def both_ways(*arrays):
        def attend(query, key, value, bias=None):
            return backend.attend(query, key, value, ranges, bias, dropout, size**-0.5, soft_cap)

        output, vjp = jax.vjp(attend, *arrays)
        return output, *vjp(d_output)

    query, key, value, *bias = tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    logits = torch.einsum("bqhd,bkd->bhqk", query, key[:, :, 0]) * size**-0.5
    logits = (logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)) + sum(bias)
    allowed = torch.tensor(visible(ranges).any(1, keepdims=True))
    weights = logits.masked_fill(~allowed, -1e30).softmax(-1) * allowed
    if dropout:
        weights = weights * torch.tensor(np.asarray(dropout(jnp.ones(weights.shape))))
    output = torch.einsum("bhqk,bkd->bqhd", weights, value[:, :, 0])
    output.backward(torch.tensor(d_output, dtype=torch.float64))
    for actual, expected in zip(both_ways(*arrays), [output.detach(), *(x.grad for x in tensors)], strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 if dtype == np.float32 else 2e-2)


@pytest.mark.parametrize("tiling", TILING_NAMES)
@pytest.mark.parametrize("size", [24, *(pytest.param(size, marks=pytest.mark.wide) for size in (8, 64, 128))])
def test_every_tiling_is_right_across_masked_unmasked_and_skipped_blocks(tiling, size):
    segments = np.repeat([[1, 2, 0]], [10, 380, 10], axis=1)
    ranges = KeyRanges.from_mask(Mask("causal", segments, segments, window=330))
    assert_matches_dense(Triton(tiling), ranges, 1, size, has_bias=True, rate=0.2)


@pytest.mark.parametrize("length", [32, 64, 114, 128, 192])
def test_no_kernel_touches_memory_outside_its_arrays(length, monkeypatch):
    """The interpreter would read whatever is there, and a GPU may fault."""
    from triton.runtime import interpreter

    def copy_arguments(executor, *arguments):
        copies = original_copy(executor, *arguments)
        arrays[:] = [(one.data_ptr(), one.nbytes) for one in copies[1].values() if isinstance(one, torch.Tensor)]
        return copies

    def checked(access, mask_at):
        def guarded(builder, *arguments):
            addresses, mask = arguments[0].data, arguments[mask_at].data
            is_inside = np.any([(start <= addresses) & (addresses < start + size) for start, size in arrays], axis=0)
            assert (is_inside | ~mask).all()
            return access(builder, *arguments)

        return guarded

    arrays, original_copy, builder = [], interpreter.GridExecutor._init_args_hst, interpreter.InterpreterBuilder
    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", copy_arguments)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 1))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 2))
    ones = np.ones((1, length), np.int32)
    assert_matches_dense(Triton("small"), KeyRanges.from_mask(Mask("full", ones, ones)), 1, 16, has_bias=True, rate=0.1)
    assert arrays


def test_two_ranges_and_a_soft_cap():
    """Block diffusion's mask: a noisy block sees itself, and the clean copies of the blocks before it."""
    blocks, ones = np.arange(192) // 16 * 16, np.ones((1, 384), np.int32)
    starts, stops = np.stack([blocks, 0 * blocks + 192])[None], np.stack([blocks + 16, 192 + blocks])[None]
    ranges = KeyRanges(ones[:, :192], ones, starts.astype(np.int32), stops.astype(np.int32))
    assert_matches_dense(Triton(), ranges, 2, 16, has_bias=True, soft_cap=1.5)


def test_half_precision_inputs():
    segments = np.repeat([[1, 2]], [30, 70], axis=1)
    assert_matches_dense(Triton(), KeyRanges.from_mask(Mask("full", segments, segments)), 2, 16, dtype=np.float16)


@pytest.mark.parametrize("kind", ["causal", "prefix", "full"])
def test_a_shard_of_the_queries_sees_what_it_sees_in_the_whole_row(kind):
    segments = np.repeat([[1, 2, 0]], [20, 40, 4], axis=1)
    whole = Mask(kind, segments, segments, 9, positions_of(segments) < 15 if kind == "prefix" else None)
    part = KeyRanges.from_mask(whole.for_shard(jnp.int32(1), 4))
    np.testing.assert_array_equal(visible(part)[:, 0], whole.dense()[:, 16:32])


def compiled(**case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), json.dumps([case])]
    return json.loads(subprocess.check_output(command, env=environment))


def _cases():
    yield pytest.param(90, "medium", 64, {}, marks=[pytest.mark.slow, pytest.mark.smoke])
    for capability in (80, 90):
        rare = {"extras": True, "length": 114, "ranges": 2, "soft_cap": 30.0}
        yield pytest.param(capability, "small", 24, rare, marks=pytest.mark.wide)
        yield pytest.param(capability, "medium", 64, {"dtype": "float32"}, marks=pytest.mark.wide)
        for tiling in TILING_NAMES:
            for size, more in ((64, {"extras": True}), (128, {}), (256, {})):
                yield pytest.param(capability, tiling, size, more, marks=pytest.mark.wide)


@pytest.mark.parametrize(("capability", "tiling", "size", "more"), list(_cases()), ids=str)
def test_the_kernels_compile_to_tensor_core_code_with_no_atomics_and_fit_shared_memory(capability, tiling, size, more):
    kernels = compiled(capability=capability, tiling=tiling, head_dim=size, **more)
    assert len(kernels) == (4 if "extras" in more else 3)
    kibibytes = 99 if tiling == "small" else {80: 163, 90: 227}[capability]
    for kernel in kernels.values():
        assert kernel["matmul"] and not kernel["atomics"] and kernel["shared_bytes"] <= 1024 * kibibytes
        if (capability, tiling) == (90, "medium") and size <= 128 and "dtype" not in more:
            assert (kernel["matmul"], kernel["spilled_bytes"]) == ("wgmma", 0)
