"""Import and export hold about one tensor on the host, however many layers the model has."""

import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy

from blankverse.checkpoint import placement
from blankverse.huggingface.tensor_files import EXPORT_DTYPES, LazyTensor, write_shards
from blankverse.models.weights import Weights, unpadded_shapes
from tests.support import Rig, assert_trees_close

SHAPE = (2048, 64)
TENSOR_BYTES = 4 * np.prod(SHAPE)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def tensor(seed):
    return np.random.default_rng(seed).random(SHAPE[::-1], np.float32).T


@pytest.mark.parametrize("dtype", EXPORT_DTYPES)
def test_a_file_is_written_one_tensor_at_a_time(dtype, tmp_path):
    tensors = {f"t{seed}": LazyTensor(SHAPE, lambda seed=seed: tensor(seed)) for seed in range(24)}
    write_shards(tmp_path, dict(list(tensors.items())[:1]), dtype, 10**9)  # For its imports.
    (name,), peak = peak_bytes(lambda: write_shards(tmp_path, tensors, dtype, 10**9))
    assert peak < 2.5 * TENSOR_BYTES
    stored = safetensors.numpy.load_file(tmp_path / name)
    assert all(np.array_equal(stored[key], one.read().astype(EXPORT_DTYPES[dtype])) for key, one in tensors.items())


def test_a_large_parameter_is_placed_one_layer_at_a_time(monkeypatch):
    rig = Rig("causal", "model.layers=24", "model.width=64", "model.ffn_width=2048", "mesh.fsdp=2", devices=2)
    name, model = "backbone.decoder.layers.ffn.down.kernel", rig.steps.abstract_model
    weights = Weights({name: unpadded_shapes(model.param_specs, 1)[name]}, lambda _, layer: tensor(layer))

    def place():
        return placement.place_weights(weights, model, rig.steps.mesh, 1)

    expected = place()
    monkeypatch.setattr(placement, "_MAX_HOST_STACK_BYTES", 0)
    place()  # Compiles.
    placed, peak = peak_bytes(place)
    assert peak < 5 * TENSOR_BYTES and placed[name].sharding == expected[name].sharding
    assert_trees_close(jax.device_get(placed), {name: np.stack(list(map(tensor, range(24))))}, 0)
