"""The grouped matmul and the layer around it, against loops in NumPy and PyTorch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blankverse.errors import RunError, UserError
from blankverse.kernels.experts import dispatch
from blankverse.kernels.experts.dispatch import GroupedBackends, GroupedReference, GroupedSpec
from blankverse.kernels.experts.grouped_matmul import Groups, grouped_matmul
from blankverse.kernels.experts.layer import ExpertOptions, ExpertWeights, Projection, Routing, apply_experts
from blankverse.kernels.experts.megablox import Megablox
from blankverse.kernels.experts.permutation import Permutation, count_rows
from blankverse.kernels.experts.triton_matmul import TritonGrouped
from blankverse.kernels.experts.xla import XlaGrouped
from blankverse.kernels.selection import KernelError
from tests.support import assert_trees_close, make_mesh

BACKENDS = {"xla": XlaGrouped(), "megablox": Megablox(interpret=True), "triton": TritonGrouped("small")}


@pytest.mark.parametrize("sizes", [(0, 2, 0, 1, 0), pytest.param((0, 0, 0, 0, 0), marks=pytest.mark.wide)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_multiplies_each_group_by_its_own_matrix(backend, sizes):
    rng, sizes = np.random.default_rng(0), 128 * np.array(sizes, np.int32)
    rows, kernels, d_y = (rng.normal(size=one).astype(np.float32) for one in ((512, 40), (5, 40, 136), (512, 136)))
    owners = np.zeros((512, 5))
    owners[np.arange(sizes.sum()), np.repeat(np.arange(5), sizes)] = 1

    @jax.jit
    def run(rows, kernels, groups):
        y, vjp = jax.vjp(lambda *arrays: grouped_matmul(BACKENDS[backend], "none", *arrays, groups), rows, kernels)
        return dict(enumerate((y, *vjp(jnp.asarray(d_y)))))

    expected = [
        np.einsum("rg,ri,gio->ro", owners, rows, kernels),
        np.einsum("rg,ro,gio->ri", owners, d_y, kernels),
        np.einsum("rg,ri,ro->gio", owners, rows, d_y),
    ]
    assert_trees_close(run(rows, kernels, Groups(sizes, 128)), dict(enumerate(expected)), 1e-5)


def test_the_portable_backend_multiplies_one_tile_at_a_time_and_only_those_in_use():
    arrays = jnp.ones((64, 8)), jnp.ones((32, 8, 8)), Groups(jnp.zeros(32, jnp.int32), 4)
    traced = str(jax.make_jaxpr(jax.grad(lambda *x: grouped_matmul(XlaGrouped(), "none", *x).sum(), (0, 1)))(*arrays))
    products = [line.split(" = ")[0].split(":")[1] for line in traced.splitlines() if "= dot_general" in line]
    assert sorted(products) == ["f32[4,8]", "f32[4,8]", "f32[8,8]"] and "while[" in traced


_sort = jax.jit(Permutation.sort, static_argnums=(1, 2, 3))


@given(st.lists(st.integers(-2, 6), min_size=24, max_size=24))
def test_every_copy_of_a_devices_experts_gets_one_row_in_its_experts_group(choices):
    choices = np.reshape(choices, (12, 2))
    rows, copies, groups = jax.device_get(_sort(choices, 5, 4, count_rows(24, 5, 4)))
    is_own = (choices >= 0) & (choices < 5)
    np.testing.assert_array_equal(groups.sizes, -(-np.bincount(choices[is_own], minlength=5) // 4) * 4)
    np.testing.assert_array_equal(np.repeat(np.arange(5), groups.sizes)[rows[is_own]], choices[is_own])
    np.testing.assert_array_equal(copies[rows[is_own]], np.flatnonzero(is_own))
    assert (rows[~is_own] < 0).all() and (copies >= 0).sum() == is_own.sum()


@pytest.mark.parametrize(
    ("backend", "mesh"),
    [
        ("xla", {"expert": 4, "tensor": 2}),
        ("xla", {"fsdp": 2, "expert": 2, "context": 2}),
        pytest.param("xla", {}, marks=pytest.mark.wide),
        pytest.param("megablox", {"expert": 2, "tensor": 2}, marks=pytest.mark.wide),
        pytest.param("triton", {"expert": 2, "fsdp": 2}, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_no_token_is_dropped_when_some_experts_are_empty_and_others_overloaded(backend, mesh):
    rng = np.random.default_rng(0)
    shapes = {
        "x": (4, 15, 8),
        "factors": (4, 15, 2),
        "gate": (8, 8, 6),
        "up": (8, 8, 6),
        "down": (8, 6, 8),
        "b": (8, 6),
    }
    arrays = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    cotangent = rng.normal(size=shapes["x"]).astype(np.float32)

    @jax.jit
    def run(arrays, choices):
        def apply(a):
            weights = ExpertWeights((Projection(a["gate"], a["b"]), Projection(a["up"])), a["down"])
            return apply_experts(
                a["x"], Routing(choices, a["factors"]), weights, ExpertOptions("silu", BACKENDS[backend])
            )

        y, vjp = jax.vjp(apply, arrays)
        return vjp(cotangent)[0] | {"y": y}

    # Spread out, and then nearly all on the experts of one device.
    for pull in (0, 3):
        choices = np.argsort(rng.normal(size=(4, 15, 8)) + pull * (np.arange(8) < 2) - 99 * (np.arange(8) == 5))[
            ..., -2:
        ]
        t = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
        y = torch.zeros(shapes["x"])
        for (row, column, slot), expert in np.ndenumerate(choices):
            x = t["x"][row, column]
            inner = torch.nn.functional.silu(x @ t["gate"][expert] + t["b"][expert]) * (x @ t["up"][expert])
            y[row, column] += t["factors"][row, column, slot] * inner @ t["down"][expert]
        y.backward(torch.tensor(cotangent))
        with jax.set_mesh(make_mesh(**mesh)):
            actual = jax.device_get(run(arrays, choices))
        assert_trees_close(
            actual, {name: one.grad.numpy() for name, one in t.items()} | {"y": y.detach().numpy()}, 1e-5
        )
        assert not actual["down"][5].any()


@dataclasses.dataclass(frozen=True)
class Faulty(XlaGrouped):
    label: str = "sound"
    name = "triton"

    def matmul(self, rows, kernels, groups, dtype, *, transposed):
        y = super().matmul(rows, kernels, groups, dtype, transposed=transposed)
        is_unused = jnp.arange(len(rows))[:, None] >= groups.ends[-1]
        return jnp.where(is_unused, jnp.nan, y) if self.label == "leaves rows unwritten" else y

    def kernel_gradient(self, rows, d_output, groups, dtype):
        gradient = super().kernel_gradient(rows, d_output, groups, dtype)
        return gradient.at[1].set(gradient[0]) if self.label == "fills an empty group" else gradient


SPEC = GroupedSpec(16, 32, 48, "bfloat16")


@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_the_check_passes_a_sound_kernel(quantization):
    assert 0 < GroupedReference(dataclasses.replace(SPEC, quantization=quantization)).check(BACKENDS["triton"]) < 0.005


def test_a_wrong_kernel_is_dropped_and_the_fastest_of_the_others_is_chosen(monkeypatch):
    seconds = {"leaves rows unwritten": 1, "fills an empty group": 1, "slow": 3, "fast": 2}
    monkeypatch.setattr(GroupedBackends, "considered", lambda _: list(map(Faulty, seconds)))
    monkeypatch.setattr(dispatch, "time_backend", lambda backend, *_: seconds[backend.label])
    assert GroupedBackends().choose([SPEC], 1000)[0].label == "fast"
    del seconds["slow"], seconds["fast"]
    with pytest.raises(RunError, match=r"model\.grouped_matmul=xla"):
        GroupedBackends().choose([SPEC], 1000)
    with pytest.raises(KernelError, match="kernel gradient"):
        GroupedReference(SPEC).check(Faulty("fills an empty group"))


def test_a_backend_is_timed_on_the_runs_shapes():
    assert dispatch.time_backend(XlaGrouped(), SPEC, 100) > 0


def test_each_platform_has_its_default_and_a_named_backend_must_run():
    defaults = {one: GroupedBackends("auto", one).default().name for one in ("cpu", "tpu", "gpu")}
    assert defaults == {"cpu": "xla", "tpu": "megablox", "gpu": "triton"}
    assert GroupedBackends("auto", "tpu", quantization="int8").default().name == "xla"
    with pytest.raises(UserError, match=r"model\.grouped_matmul=megablox"):
        GroupedBackends("megablox", "gpu").default()
