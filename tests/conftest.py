import collections
import contextlib
import functools
import gc
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

# Before anything imports JAX or transformers: stay on the CPU and off the network.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1", JAX_NUM_CPU_DEVICES="8")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", TRITON_INTERPRET="1")
os.environ.update(OMP_NUM_THREADS="1")  # Each worker has one core, on which PyTorch's other threads would only spin.

import hypothesis
import jax
import pytest

import blankverse
from blankverse.inference import runner
from blankverse.parallel import mesh
from blankverse.trainer import compiled_steps, train
from tests import support

# Compiling takes far longer than running models this small.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
with mock.patch.dict(os.environ, support.QUICK_COMPILER):
    jax.jit(lambda: 0)()  # XLA reads its flags once, so neither libtpu nor another process need see them.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

_MAPPINGS, _finished_tests = Path("/proc/self/maps"), itertools.count()


def pytest_collection_finish():
    """Tracing makes many small objects, and the collector would go through all of PyTorch and JAX again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def shared_caches(tmp_path_factory, pytestconfig):
    """Tests share tokenizers and stores. Workers, and later runs, also share compiled steps."""
    os.environ["BLANKVERSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    support.write_corpus(path)
    return path


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """A corpus whose documents have several sentences."""
    path = tmp_path_factory.mktemp("prose") / "prose.jsonl"
    support.write_corpus(path, documents=24, sentence=4)
    return path


@pytest.fixture(autouse=True)
def use_devices(monkeypatch):
    """`train` and `eval` see one of the eight virtual devices, until a test asks for more."""

    def use(count):
        for module in (train, runner):
            monkeypatch.setattr(module, "build_mesh", functools.partial(mesh.build_mesh, devices=jax.devices()[:count]))

    use(1)
    return use


@pytest.fixture(autouse=True)
def bounded_programs():
    """Each compiled kernel takes memory mappings, and XLA crashes at Linux's default limit of 65,530 for a process."""
    yield
    if next(_finished_tests) % 8 == 0 and _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > 35_000:
        compiled_steps._recent_steps.clear()
        support.shared_rig.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def own_steps(monkeypatch):
    """For a test that patches what is traced or compiled. It gets no other test's steps, and leaves them none."""
    monkeypatch.setattr(compiled_steps, "_recent_steps", collections.deque())


@pytest.fixture
def job(corpus, prose, tmp_path):
    """Makes the config of a short run in this test's folder."""

    def make(*overrides, objective="causal", name="run"):
        text = corpus if objective in ("causal", "mlm", "rtd", "span") else prose
        return support.tiny_config(objective, *support.short_run(text, tmp_path / name), *overrides)

    return make


@pytest.fixture(scope="session")
def first_runs(tmp_path_factory):
    """Above the workers' own folders."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "finished"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def finished(job, first_runs, tmp_path):
    """Gives this test a copy of `job`'s run, with checkpoints at steps 4, 8 and 12. The first to ask trains it."""

    def copy(objective="causal", name="run"):
        if not (first_runs / objective).exists():
            draft = blankverse.train(
                job(f"run.dir={first_runs}/{objective}-{os.getpid()}", objective=objective)
            ).run_dir
            with contextlib.suppress(OSError):  # The other worker's was done sooner.
                draft.rename(first_runs / objective)
        return shutil.copytree(first_runs / objective, tmp_path / name)

    return copy


@pytest.fixture
def run(finished):
    return finished()
