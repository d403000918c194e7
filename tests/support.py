"""Tiny configs, tokenizers and stores that the tests share."""

import functools
import json
import math
import os
import random
import re
import shutil
import socket
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from typer.testing import CliRunner

import blankverse
from blankverse.cli import app
from blankverse.configs.data import UNNAMED, DataConfig
from blankverse.data_pipeline.batches import batch_fields, finish_batch
from blankverse.data_pipeline.loader import Loader
from blankverse.data_pipeline.rows import NO_TOKEN, RawRows, RowShape
from blankverse.data_pipeline.stores.manifest import store_in_memory
from blankverse.data_pipeline.tokenizers.sentencepiece_model import PieceProto, SentencePieceTokenizer
from blankverse.data_pipeline.tokenizers.tokenizer import is_fim_token
from blankverse.kernels.attention.dispatch import Attention, Backends
from blankverse.objectives import registry
from blankverse.parallel.axes import MeshShape
from blankverse.parallel.mesh import build_mesh, place_batch
from blankverse.trainer.compiled_steps import StepFunctions
from blankverse.trainer.metrics import compute_metrics
from blankverse.trainer.step import StepConfig
from blankverse.trainer.validation import validate

PRESET_OF_STACK = {"encoder": "bert", "decoder": "gpt2", "encoder-decoder": "t5", "window": "nplm", "lstm": "elmo"}
VARIANTS = {
    "prefix decoder": ["prefix", "model.preset=gpt2"],
    "ul2 decoder": ["ul2", "model.preset=gpt2"],
    "disentangled rtd": ["rtd", "objective.sharing=disentangled"],
    "sequential mtp with fim": ["mtp", "objective.heads=sequential", "objective.depth=2", "objective.fim_rate=0.6"],
    "uniform d3pm": ["d3pm", "objective.transition=uniform", "objective.clean_weight=0.01"],
    "direct nplm": ["nplm", "objective.direct=true"],
    "sampled elmo": ["elmo", "objective.samples=24"],
}
"""Settings that give an objective another device half, or other parameters."""
TINY = ["model.width=32", "model.heads=4", "model.layers=2", "model.scan=true", "data.seq_len=32", "train.batch_size=8"]
SMALL_NETWORKS = {"nplm": [], "elmo": ["model.filters=[8,8,16]", "model.word_bytes=6"]}
_OLDER_EMITTERS = "--xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
"""They compile in under half the time. Later releases have lost them."""
QUICK_COMPILER = {"XLA_FLAGS": f"--xla_cpu_parallel_codegen_split_count=1 {_OLDER_EMITTERS}"}
"""Splitting a program for many cores only costs time on one."""
ONE_QUICK_DEVICE = {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **QUICK_COMPILER}
"""For a process that stands for a host."""
WORDS = 90
"""In `word_tokenizer`, ids under this are ordinary."""


def objective_settings(objective):
    """Of an objective or a variant, with a model that it can train."""
    name, *own = VARIANTS.get(objective, [objective])
    preset = "xlnet" if name == "plm" else PRESET_OF_STACK[registry.get_host_class(name).stack]
    return [f"objective.name={name}", f"model.preset={preset}", *own]


def uses_a_backend(objective):
    """XLNet's attention is its own."""
    return objective.split()[-1] not in ("plm", *SMALL_NETWORKS)


def emulated(platform, requested="auto"):
    """That platform's attention kernels, on a CPU."""
    return Attention(Backends(requested, platform, interpret=True))


def make_mesh(**sizes):
    shape = MeshShape(**sizes)
    axis_types = (jax.sharding.AxisType.Auto,) * len(shape)
    return jax.make_mesh(shape, MeshShape._fields, axis_types, devices=jax.devices()[: math.prod(shape)])


def unchecked_config(recipe, overrides):
    """As `load_config`, but a setting may be without effect, so that tests can share theirs across models."""
    with mock.patch.object(blankverse.Config, "check_effects"):
        return blankverse.load_config(recipe, overrides)


def tiny_config(objective, *overrides):
    own = SMALL_NETWORKS.get(objective.split()[-1], [])
    return unchecked_config("gpt-tiny", [*objective_settings(objective), *TINY, *overrides, *own])


def settings_for(objective, *settings):
    """The objective's settings and these, less those that a network with no attention would refuse."""
    network = objective.split()[-1]
    unread = ("model.heads", "model.kv_heads", "model.scan", *(("model.layers", "model.remat") * (network == "nplm")))
    kept = [one for one in settings if network not in SMALL_NETWORKS or not one.startswith(unread)]
    return [*objective_settings(objective), *kept, *SMALL_NETWORKS.get(network, [])]


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def short_run(corpus, folder, *, trains_tokenizer=True):
    return [
        f"data.files={corpus}",
        f"run.dir={folder}",
        *(["data.vocab_size=420"] if trains_tokenizer else []),
        "data.holdout=0.2",
        "train.steps=12",
        "checkpoint.every=4",
        "checkpoint.keep=null",
        "log.every=1",
        "eval.every=6",
        "log.peak_tflops=1",
    ]


def write_corpus(path, documents=30, seed=0, sentence=None):
    """An epoch of it takes under ten steps of `tiny_config`. `sentence` is the words in each, if not all."""
    rng = random.Random(seed)
    words = ["the", "ship", "sailed", "north", "while", "a", "whale", "slept", "under", "grey", "water", "café"]
    texts = (" ".join(rng.choices(words, k=rng.randint(3, 90))) + "." for _ in range(documents))
    if sentence:
        texts = (
            re.sub(rf"((\S+ ){{{sentence}}})(.)", lambda m: f"{m[1][:-1]}. {m[3].upper()}", text) for text in texts
        )
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def word_tokenizer(special=(), pad="<pad>"):
    """Id 0 is a word. `pad` spells the padding token; None leaves it out. For FIM, each word is one character."""
    is_cut = any(map(is_fim_token, special))
    proto = ModelProto()
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    proto.trainer_spec.pad_piece = pad or "<none>"
    for index in range(WORDS):
        proto.pieces.add(piece=chr(0x4E00 + index) if is_cut else f"▁w{index}", score=-index)
    proto.pieces.add(piece="<unk>", type=PieceProto.UNKNOWN)
    for text in dict.fromkeys(["</s>", pad or "</s>"]):
        proto.pieces.add(piece=text, type=PieceProto.CONTROL)
    return SentencePieceTokenizer(proto.SerializeToString()).with_special(special)


def sentence_starts(document):
    """In the tests' documents, a sentence has four tokens."""
    return np.arange(len(document)) % 4 == 0


def store_of(documents):
    return store_in_memory(documents, 2**20, np.concatenate(list(map(sentence_starts, documents))))


def random_documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, WORDS, length) for length in lengths]


def raw_rows(shape, rows, first_number=0, seed=0):
    """Rows that hold exactly the given lists of whole documents."""
    tokens = np.full((len(rows), shape.width + shape.gap), NO_TOKEN, np.int32)
    segments, starts = np.zeros_like(tokens), np.zeros(tokens.shape, bool)
    for row, documents in enumerate(rows):
        column = 0
        for segment, document in enumerate(documents, 1):
            assert column + len(document) <= shape.width
            tokens[row, column : column + len(document)] = document
            starts[row, column : column + len(document)] = sentence_starts(document)
            segments[row, column : column + len(document) + shape.gap] = segment
            column += len(document) + shape.gap
    numbers, zeros = first_number + np.arange(len(rows)), np.zeros(len(rows), np.int32)

    def other_text(rows, segments, draws, width):
        return raw_rows(RowShape(width, 0), [random_documents([width], int(draw * 1000)) for draw in draws])

    text = (array[:, : shape.width] for array in (tokens, segments, starts))
    return RawRows(*text, zeros > 0, zeros + NO_TOKEN, numbers, zeros, numbers, zeros, seed, other_text)


def random_params(abstract_model, seed=0):
    """Norms and biases too, so that no mistake can hide behind a zero or a one."""
    rng = np.random.default_rng(seed)
    return {
        name: (
            one.mean + rng.normal(0, 1 / math.sqrt(one.shape[-2]) if one.role == "matrix" else 0.3, one.shape)
        ).astype(np.float32)
        for name, one in abstract_model.param_specs.items()
    }


class Rig:
    """Both halves of an objective and its steps, with no files."""

    def __init__(self, objective, *overrides, devices=1, pad="<pad>", attention=None):
        self.config = tiny_config(objective, *overrides)
        self.objective = registry.Objective.of(self.config)
        self.tokenizer = word_tokenizer(self.objective.special_tokens, pad)
        self.host = self.objective.host_half(self.tokenizer)
        self._devices, self._attention = devices, attention

    @functools.cached_property
    def steps(self):
        mesh = build_mesh(self.config, jax.devices()[: self._devices])
        model = self.objective.device_half(len(self.tokenizer))
        attention = self._attention or Attention(Backends.for_device(self.config.model.attention, jax.devices()[0]))
        return StepFunctions(StepConfig.from_config(self.config), model, batch_fields(self.host), mesh, attention)

    def random_params(self):
        return random_params(self.steps.abstract_model) | self.steps.abstract_model.values_from(self.tokenizer)

    def initial_state(self):
        return self.steps.initialize(0, self.steps.abstract_model.values_from(self.tokenizer))

    def update(self, state, batch, learning_rate, step=1):
        return self.steps.update(state, batch, learning_rate, self.steps.loss_weights(step, self.config.train.steps))

    def validate(self, loader, variables):
        metrics = validate(self.steps, loader, variables, self.steps.loss_weights(1, 1000), max_rows=2048)
        return {name.removeprefix("validation_"): value for name, value in metrics.items()}

    def batch(self, rows, **options):
        """Empty rows fill the batch."""
        rows = [*rows, *[[]] * (self.config.train.batch_size - len(rows))]
        return finish_batch(self.host, raw_rows(self.host.row_shape, rows, **options)).arrays

    def loader(self, documents, holdout=0, seed=0):
        data, stores = DataConfig(holdout=holdout), {UNNAMED: store_of(documents)}
        return Loader(data, stores, self.host, batch_size=self.config.train.batch_size, seed=seed)

    def place(self, params, batch):
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.steps.abstract_state.variables)
        return jax.device_put(params, shardings), place_batch(batch, self.steps.mesh)

    def gradient_and_sums(self, params, batch):
        with jax.set_mesh(self.steps.mesh):
            return jax.device_get(self._gradient(*self.place(params, batch), self.steps.loss_weights(1, 1000)))

    @functools.cached_property
    def _gradient(self):
        return jax.jit(self.steps.gradient)

    def gradient(self, params, batch):
        gradient, sums = self.gradient_and_sums(params, batch)
        return gradient, self.metrics(sums)

    def evaluate(self, params, batch):
        return self.metrics(self.steps.evaluate(*self.place(params, batch)))

    def metrics(self, sums):
        return compute_metrics([sums], self.steps.loss_weights(1, 1000))


shared_rig = functools.cache(Rig)
"""For tests that would trace the same step, and patch nothing."""


def uneven_rows(rig):
    """Full, packed, nearly empty and empty rows."""
    width, gap = rig.host.row_shape.width, rig.host.row_shape.gap
    lengths = [[width], [9, width - 9 - gap], [2], [], [width], [5, 4], [3], [width - 1]]
    return [random_documents(row, seed) for seed, row in enumerate(lengths)]


def assert_trees_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        scale = max(1.0, float(np.abs(value).max()))
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance * scale, err_msg=name)


def read_metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def read_events(run, kind=None):
    events = (json.loads(line) for line in (Path(run) / "events.jsonl").read_text().splitlines())
    return [event for event in events if kind in (None, event["event"])]


def repeatable(metrics):
    """The logged figures that depend on neither the clock nor the machine."""
    timed = {"step_seconds", "tokens_per_second", "input_wait_seconds", "mfu", "goodput"}
    timed |= {"memory_bytes", "peak_memory_bytes"}
    return [{name: value for name, value in line.items() if name not in timed} for line in metrics]


def rewind(run, copy, step):
    """A copy of a run as a kill would have left it, with `step` its last checkpoint."""
    shutil.copytree(run, copy)
    for checkpoint in (Path(copy) / "checkpoints").iterdir():
        if int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)


def truncate(checkpoint):
    files = (path for path in (checkpoint / "params").rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)


def wait_for_port(port, server):
    while True:
        assert server.poll() is None
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
