import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blankverse.errors import RunError
from blankverse.kernels.attention import autotune
from blankverse.kernels.attention.autotune import CheckedAttention, choose_kernel
from blankverse.kernels.attention.backend import AttentionSpec
from blankverse.kernels.attention.cudnn import Cudnn, CudnnPacked
from blankverse.kernels.attention.dispatch import Backends
from blankverse.kernels.attention.self_check import Reference, make_synthetic_mask
from blankverse.kernels.attention.splash import Splash
from blankverse.kernels.attention.triton_attention import Triton
from blankverse.kernels.attention.xla import Xla
from blankverse.kernels.selection import KernelError, KernelTrial, merge_trials

SPEC = AttentionSpec("causal", None, 128, 128, 2, 1, 16, "bfloat16", scale=0.25)
BIASED = dataclasses.replace(SPEC, has_bias=True, dropout=0.1, soft_cap=50.0)
CALLS = itertools.count()


@pytest.mark.parametrize(
    ("backend", "change"),
    [
        (Splash(interpret=True), {"window": 20}),
        (Cudnn(interpret=True), {"has_bias": True, "kind": "full"}),
        (CudnnPacked(interpret=True), {}),
        (Triton(), {"kind": "prefix", "dropout": 0.1}),
        (Cudnn(interpret=True), {"query_shards": 4}),
        (Triton(), {"kind": "block", "block_size": 4, "soft_cap": 50.0}),
    ],
)
def test_the_check_passes_a_sound_kernel_in_bfloat16(backend, change):
    assert 0 < Reference(dataclasses.replace(SPEC, **change)).check(backend) < 0.015


@dataclasses.dataclass(frozen=True)
class Kernel:
    """XLA's attention, with the fault that its label names."""

    label: str

    def __call__(self, query, key, value, mask, bias, dropout, scale, soft_cap):
        if self.label == "ignores segments":
            mask = jax.tree.map(jnp.ones_like, mask)
        if self.label == "loses a gradient":
            bias = jax.lax.stop_gradient(bias)
        if self.label == "does not compile":
            raise NotImplementedError("no such kernel")
        dropout = None if self.label == "ignores dropout" else dropout
        output = Xla()(query, key, value, mask, bias, dropout, scale, None if "soft cap" in self.label else soft_cap)
        if self.label == "varies":
            noise = jax.pure_callback(
                lambda _: np.float32(next(CALLS) % 3), jax.ShapeDtypeStruct((), jnp.float32), mask.key_segments
            )
            output = output.at[0, 0, 0, 0].multiply(1 + noise.astype(output.dtype) / 64)
        if self.label == "gives NaN at padding":
            output += jnp.where(mask.query_segments[..., None, None] > 0, 0, jnp.nan).astype(output.dtype)
        if self.label == "misses one position":
            output = output.at[1, -1, 0].add(jax.lax.stop_gradient(-output[1, -1, 0]))
        return output


@pytest.fixture(scope="module")
def reference():
    return Reference(BIASED)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ignores segments", "differs.*XLA"),
        ("ignores dropout", "differs.*XLA"),
        ("ignores the soft cap", "differs.*XLA"),
        ("loses a gradient", "bias gradient"),
        ("gives NaN at padding", "nan"),
        ("misses one position", "output differs .* 1 position"),
        ("varies", "changes"),
        ("does not compile", "no such kernel"),
    ],
)
def test_the_check_catches_a_kernel_that(reference, fault, message):
    with pytest.raises(KernelError, match=message):
        reference.check(Kernel(fault))


@pytest.fixture
def timed(monkeypatch):
    """Gives each label a time, and lists those that are timed."""
    seconds, labels = {"slow": 3.0, "fast": 2.0, "ignores segments": 1.0}, []
    monkeypatch.setattr(autotune, "time_kernel", lambda one, *_: labels.append(one.label) or seconds[one.label])
    return labels


CANDIDATES = [Kernel(label) for label in ("does not compile", "slow", "ignores segments", "fast", "too large")]


def test_the_fastest_correct_candidate_wins_and_the_dropped_ones_are_named(timed, caplog):
    choice = choose_kernel(CANDIDATES, SPEC, make_synthetic_mask(SPEC, 2))
    assert choice.backend.label == "fast" and "slow 3e+03 ms" in choice.reason
    assert timed == ["slow", "fast", "too large"]
    assert [record.args[1] for record in caplog.records] == ["does not compile", "ignores segments", "too large"]


@pytest.mark.parametrize(("known", "chosen", "timings"), [("slow", "slow", 0), ("ignores segments", "fast", 2)])
def test_a_known_choice_is_kept_untimed_unless_it_fails_its_check(timed, known, chosen, timings):
    choice = choose_kernel(CANDIDATES[1:4], SPEC, make_synthetic_mask(SPEC, 2), (known, "as before"))
    assert (choice.backend.label, len(timed)) == (chosen, timings)


def test_a_candidate_that_fails_on_another_host_is_dropped_on_this_one(timed):
    others = iter([KernelTrial(None, 0.0, 1.0), KernelTrial("it cannot run there")])
    candidates, mask = [Kernel("slow"), Kernel("fast")], make_synthetic_mask(SPEC, 2)
    choice = choose_kernel(candidates, SPEC, mask, agree=lambda own: merge_trials([own, next(others)]))
    assert choice.backend.label == "slow" and "3e+03 ms" in choice.reason


def test_a_run_whose_every_kernel_fails_stops_rather_than_run_slowly():
    with pytest.raises(RunError, match=r"(?s)no such kernel.*model.attention=xla"):
        choose_kernel(CANDIDATES[:1], SPEC)


def test_a_kernel_is_checked_for_real_while_a_forward_pass_is_being_traced(monkeypatch):
    monkeypatch.setattr(Triton, "__call__", lambda self, *arrays: Kernel("does not compile")(*arrays))
    attention, x = CheckedAttention(Backends("auto", "gpu", interpret=True)), jnp.ones((2, 128, 1, 16))
    jax.eval_shape(lambda x: attention(x, x, x, make_synthetic_mask(SPEC, 2), None, None, 1.0), x)
    assert [choice.backend.name for choice in attention.choices.values()] == ["cudnn"]
