"""Every setting that the user gives either changes the run or is refused.

The oracle knows nothing of the schema's marks. It compares what two configs compute: the learning rates, the declared
parameters, the batches, and the traced programs of the loss and the optimizer.
"""

import functools
import hashlib
import json
import re
import sys
import typing

import jax
import numpy as np
import pytest

import blankverse
from blankverse import Config, UserError
from blankverse.configs.data import UNNAMED, FilesConfig, NewTokenizer
from blankverse.configs.effects import walk_fields
from blankverse.configs.launch import LaunchConfig
from blankverse.configs.loader import to_yaml, with_overrides
from blankverse.configs.settings import Settings
from blankverse.configs.validation import flatten
from blankverse.data_pipeline.batches import batch_fields
from blankverse.data_pipeline.loader import Loader
from blankverse.launch import code
from blankverse.objectives.registry import Objective, objectives
from blankverse.parallel.mesh import build_mesh
from blankverse.trainer.compiled_steps import get_steps
from blankverse.trainer.schedule import LearningRateSchedule
from tests.support import cli, objective_settings, random_documents, store_of, unchecked_config, word_tokenizer

SMALL = [
    "model.width=16",
    "model.heads=2",
    "model.layers=2",
    "data.seq_len=32",
    "train.batch_size=8",
    "data.holdout=0.1",
    "data.open_blocks=16",
]
CONTEXTS = {name: objective_settings(name) for name in objectives()} | {
    "long llama": [
        *("model.preset=llama", "model.rope_scaling=yarn", "model.rope_factor=4", "model.rope_original_positions=256"),
        *("model.window=4", "model.global_every=2", "optimizer.name=muon", "optimizer.schedule=wsd"),
    ],
    "modernbert": [
        *("objective.name=mlm", "model.preset=modernbert", "objective.masking=span", "objective.format=segment-pair"),
        *("optimizer.name=adafactor", "optimizer.schedule=inverse_sqrt", "optimizer.weight_decay=0"),
    ],
    "ramp": ["train.ramp_from=2", "train.ramp_steps=60", "optimizer.schedule=wsd", "optimizer.warmup_tokens=9000"],
    "completep": ["model.preset=qwen3", "mup.base_width=4", "mup.base_layers=4", "optimizer.name=stable-adamw"],
    "t5gemma": [
        *("objective.name=span", "model.preset=t5gemma", "model.window=3", "model.qk_norm=true"),
        *("model.rope_scaling=linear", "model.rope_factor=4"),
    ],
    "experts": ["model.preset=mixtral", "model.expert_width=8", "train.quantization=int8"],
    "sigmoid experts": ["model.experts=4", "model.router=sigmoid", "model.layers=3"],
    "timed blocks": [*objective_settings("block-diffusion"), "objective.estimator=time"],
    "roberta": ["objective.name=mlm", "model.preset=roberta", "model.position_offset=2"],
    "nth word": [*objective_settings("mlm"), "objective.masking=nth-word"],
    "counted masks": [*objective_settings("mdlm"), "objective.estimator=count"],
}
ALL_KEYS_IN_CI = ("causal",)
"""The other contexts try their objective's keys in CI, and the rest under `make test-all`."""

# These choose a model or an objective whole, or files, and the tests of each cover them.
CHOICES = {"model.preset", "model.stack", "model.init_from", "objective.name", "run.branch_from", "data.tokenizer"}
COMPUTED = (
    "model.",
    "objective.",
    "optimizer.",
    "mup.",
    "train.",
    "run.seed",
    "data.seq_len",
    "data.holdout",
    "data.block_rows",
)
VALUES = {
    "train.tokens": ["5000"],
    "optimizer.warmup_tokens": ["5000"],
    "optimizer.cooldown_tokens": ["5000"],
    "model.rope_turns": ["[16,99]"],
    "model.rope_original_positions": ["9999"],
    "model.filters": ["[4,4]"],
    "model.dtype": ["bfloat16"],
    "model.attention": ["splash"],
    "model.grouped_matmul": ["triton"],
    "model.dense_layers": ["1"],
    "train.emulate_quantization": [],  # It only lifts a refusal.
    "model.loss_chunk": ["16"],
    "objective.masking": ["ngram"],
    "objective.short_share": ["0.5"],
    "model.scan": ["false"],
    "model.remat": ["full"],
    "model.attention_bias": ["qkv"],
    "model.head_activation": ["silu"],
    "model.min_vocab_size": ["512"],
    "model.max_positions": ["64"],
    "model.kv_heads": ["1"],
    "model.window_pattern": ["L"],
    "model.rope_pattern": ["RN"],
    "model.decoder_layers": ["3"],
    "optimizer.decay_roles": ["[norm]"],
    "mup.base_layers": ["1"],
    "objective.boundary_targets": ["1"],
    "objective.denoisers": ["[{mode: S, density: 0.5}]"],
    "objective.prompt_end": ["w1"],
    "objective.fim_rates": [],
}
DOCUMENTS = random_documents([3, 9, 40, 70, 150, 25] * 12)


def other_values(config, settings, key):
    """Values that the key does not have, and that are not its default."""
    (*_, field), now = walk_fields(config, key, settings), flatten(config.model_dump(mode="json"))[key]
    if key in VALUES:
        return VALUES[key]
    if typing.get_origin(field.annotation) is typing.Literal:
        values = typing.get_args(field.annotation)
    elif isinstance(now, bool):
        values = [not now]
    else:
        values = [type(now)(now / 2), now * 2] if now else [0.25, 2, 4]
    return [str(value).lower() for value in values if value not in (now, field.default)]


def digest(*things):
    text = "".join(str(np.asarray(x).tobytes()) if hasattr(x, "shape") else str(x) for x in jax.tree.leaves(things))
    return hashlib.sha256(re.sub("0x[0-9a-f]+", "", text).encode()).hexdigest()


class Run:
    """What a config computes. The parts are in order of cost."""

    PARTS = ("rates", "parameters", "batches", "loss", "optimizer", "update")

    def __init__(self, config):
        self.config, self.objective = config, Objective.of(config)
        self.tokenizer = word_tokenizer(self.objective.special_tokens)
        self.host = self.objective.host_half(self.tokenizer)

    @functools.cached_property
    def steps(self):
        model = self.objective.device_half(len(self.tokenizer))
        return get_steps(self.config, model, batch_fields(self.host), build_mesh(self.config, jax.devices()[:1]))

    @functools.cached_property
    def rates(self):
        train = self.config.train
        return digest(list(map(LearningRateSchedule(self.config), range(1, train.steps + 1))))

    @functools.cached_property
    def parameters(self):
        # The context length that an export states, and a kernel asked for by name, are no part of a CPU's program.
        model = self.config.sized_model()
        stated = (model.max_positions, model.attention) if model.is_transformer else ()
        return digest(repr(self.steps.abstract_model.param_specs), self.tokenizer.fingerprint, stated)

    @functools.cached_property
    def batches(self):
        config, stores = self.config, {UNNAMED: store_of(DOCUMENTS)}
        sizes = self.objective.timeline.phases[0].batches
        loader = Loader(config.data, stores, self.host, batch_size=sizes, seed=config.run.seed)
        return digest([loader.batch(step).arrays for step in (1, 2, 3, 40, 41, 90)])

    def _traced(self, function, *arguments):
        traced = jax.make_jaxpr(function)(*arguments)
        return digest(str(traced), traced.consts)

    @functools.cached_property
    def loss(self):
        steps, *weights = (
            self.steps,
            [self.objective.at(step).settings.model_dump(include={"weight"}) for step in (1, 400, 1000)],
            [self.steps.loss_weights(step, self.config.train.steps) for step in (1, self.config.train.steps)],
        )
        sums = functools.partial(steps._loss_sums, training=True)
        return digest(self._traced(sums, steps.abstract_state.variables, steps._abstract_batch), weights)

    @functools.cached_property
    def optimizer(self):
        state = self.steps.abstract_state
        return self._traced(self.steps._optimizer.update, state.params, state.opt_state, state.params)

    @functools.cached_property
    def update(self):
        steps = self.steps
        with jax.set_mesh(steps.mesh):
            return self._traced(
                steps._update, steps.abstract_state, steps._abstract_batch, 1.0, steps.loss_weights(1, 1000)
            )

    def differs_from(self, other, key):
        parts = ("rates", "optimizer") if key.startswith(("optimizer.", "mup.")) else self.PARTS
        return any(getattr(self, part) != getattr(other, part) for part in parts)


def cases():
    for name in CONTEXTS:
        yield pytest.param(name, True, id=f"{name}, its own keys")
        yield pytest.param(name, False, id=name, marks=() if name in ALL_KEYS_IN_CI else pytest.mark.wide)


@pytest.mark.usefixtures("own_steps")
@pytest.mark.parametrize(("context", "is_own"), list(cases()))
def test_a_setting_changes_the_run_or_is_refused(context, is_own, tmp_path):
    # As a stored config, so that the one override is all that the user gives.
    small = {"nplm": ["model.window=2"], "elmo": ["model.filters=[4,4,8]", "model.word_bytes=6"]}.get(context, [])
    base = unchecked_config(None, [*SMALL, *small, *CONTEXTS[context]])
    (path := tmp_path / "base.yaml").write_text(to_yaml(base))
    run, settings = Run(base), Objective.of(base).settings
    keys = [key for key in flatten(base.model_dump()) if key.startswith(COMPUTED) and key not in CHOICES]
    refused, silent = [], []
    for key in (key for key in keys if key.startswith("objective.") == is_own):
        for value in other_values(base, settings, key):
            try:
                changed = Run(blankverse.load_config(path, [f"{key}={value}"]))
                silent += [] if changed.differs_from(run, key) else [f"{key}={value}"]
            except UserError as error:
                if not re.match(f"{key} .*no effect", str(error)):
                    continue  # The value is not valid here.
                refused.append(f"{key}={value}")
            break
    wrongly_refused = [one for one in refused if Run(with_overrides(base, [one])).differs_from(run, one)]
    assert (silent, wrongly_refused) == ([], [])


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.tokenizer=tok", "data.vocab_size=999"],
        ["data.tokenizer=tok", "data.kind=unigram"],
        ["data.min_count=3"],
        ["data.lowercase=true"],
        ["data.text_field=body"],
        ["data.block_rows=1", "data.open_blocks=64"],
        ["data.sources.a.files=a", "data.sources.a.weight=3"],
        ["data.sources={a: {files: a, holdout: 9}, b: {files: b, holdout: 9}}", "data.holdout=0.1"],
        ["data.holdout=0", "eval.every=5"],
        ["data.holdout=0", "checkpoint.best=validation_loss"],
        ["data.size_exponent=0.5"],
        ["data.top_sources=2"],
        ["train.ramp_steps=5"],
        ["log.profile_steps=2"],
        ["train.spike_sigmas=4"],
        ["train.divergence_steps=9"],
        ["downstream.every=5"],
        ["downstream.max_new_tokens=5"],
        ["model.rope_scaling=linear"],
    ],
    ids=" ".join,
)
def test_a_setting_outside_the_step_is_refused_where_it_has_no_effect(overrides):
    with pytest.raises(UserError, match=f"{overrides[-1].partition('=')[0]} .*no effect"):
        blankverse.load_config("llama-tiny", overrides)


def test_every_other_key_is_read_by_a_run(job, monkeypatch):
    """With the first test, this covers the whole schema, so a new key must be shown to do something."""
    read, read_attribute = set(), Settings.__getattribute__

    def recording(self, name):
        if "configs" not in sys._getframe(1).f_code.co_filename or name in ("stages", "read_ahead_mib"):
            read.add(name)
        return read_attribute(self, name)

    config = job("log.profile_from=99", "cluster.stall_seconds=999", "train.steps=4")
    monkeypatch.setattr(Settings, "__getattribute__", recording)
    blankverse.train(config)
    monkeypatch.undo()
    keys = {*flatten(Config().model_dump()), "data.stages", "data.sources", "data.validation"} - CHOICES
    unread = {
        key for key in keys if not key.startswith((*COMPUTED, "launch.", "phases")) and key.split(".")[1] not in read
    }
    # The tests of readers, tokenizers, meshes, hosts and traces cover these, which this small run does not read.
    of_data = {f"data.{name}" for name in FilesConfig.model_fields | NewTokenizer.model_fields}
    of_hosts = {f"cluster.{name}" for name in ("host", "hosts", "join_seconds", "start_seconds", "silence_seconds")}
    others = {
        "data.built_in_corpus",
        "data.validation",
        "log.profile_steps",
        "downstream.every",
        "downstream.max_new_tokens",
    }
    others |= {f"mesh.{axis}" for axis in ("fsdp", "expert", "context", "tensor")}
    assert unread <= of_data | of_hosts | others


LAUNCH = {
    "target": "h100-16",
    "gpus_per_host": 4,
    "restarts": 77,
    "notice_seconds": 77,
    "env": "{A: b}",
    "secrets": "[s]",
    "packages": "[typer]",
    "sbatch": "[--time=1]",
    "cpus_per_gpu": 3,
    "memory_gib_per_gpu": 3,
    "node_selector": "{a: b}",
    "gpu_networks": "[]",
    "internal_ips": "true",
    "capacity": "spot",
    "slices": 2,
}
SCHEDULERS = {
    "local": [],
    "slurm": ["launch.target=h100-4"],
    "gke": ["launch.target=h100-32", "launch.image=repository"],
    "tpu-vm": ["launch.target=v6e-16", "launch.zone=z"],
}


@pytest.mark.parametrize("on", SCHEDULERS)
def test_a_launch_setting_changes_what_is_sent_or_is_refused(on, monkeypatch):
    monkeypatch.setattr(
        code, "_build_wheel", lambda name, _: (f"{name}.whl", b"PK\x05\x06" + bytes(16) + b"\x01\0" + name[:1].encode())
    )
    monkeypatch.setattr("blankverse.launch.cloud.has_credentials", lambda path: "://" not in path)

    def sent(*overrides):
        folder = "gs://bucket/run" if on in ("gke", "tpu-vm") else "run"
        settings = [f"run.dir={folder}", "train.batch_size=64", *SCHEDULERS[on], *overrides]
        result = cli("submit", "gpt-tiny", *settings, "--on", on, "--dry-run", "--json")
        if result.exit_code:
            return result.stderr
        submission = json.loads(result.stdout)
        # The supervisor of a local job reads its own settings from the config.
        files = {path: text for path, text in submission["files"].items() if on == "local" or "config.yaml" not in path}
        return submission | {"files": files}

    plain = sent()
    results = {name: sent(f"launch.{name}={LAUNCH.get(name, 'other')}") for name in LaunchConfig.model_fields}
    assert isinstance(plain, dict) and [name for name, result in results.items() if result == plain] == []
    assert ("no effect" in results["zone"]) == (on != "tpu-vm")


def test_an_override_for_another_command_is_refused_and_a_file_may_serve_several(run, corpus, tmp_path):
    for command in (
        ["train", "gpt-tiny", "launch.restarts=9"],
        ["eval", run, "--data", corpus, "optimizer.learning_rate=1"],
        ["eval", run, "--data", corpus, "model.rope_theta=9"],
    ):
        result = cli(*command)
        assert result.exit_code == 2 and re.search(f"{command[-1].partition('=')[0]} .*no effect", result.stderr)
    (tmp_path / "job.yaml").write_text("extends: gpt-tiny\nlaunch: {zone: z, sbatch: [--time=1]}")
    assert cli("submit", tmp_path / "job.yaml", "--on", "slurm", "--dry-run").exit_code == 0


def test_only_the_users_own_values_are_refused(tmp_path):
    (path := tmp_path / "job.yaml").write_text("extends: bert-tiny\nobjective: {span_stop: 0.5}\noptimizer.beta2: 0.9")
    with pytest.raises(UserError, match=r"objective\.span_stop .*objective\.masking=token"):
        blankverse.load_config(path)
    # A recipe's cool-down and initial positions are left without effect, and an override supersedes the file's beta2.
    overrides = [
        "objective.masking=span",
        "optimizer.schedule=cosine",
        "model.positions=rotary",
        "optimizer.name=adafactor",
    ]
    config = blankverse.load_config(path, overrides)
    (tmp_path / "stored.yaml").write_text(to_yaml(config))
    assert blankverse.load_config(tmp_path / "stored.yaml") == config


def test_a_best_step_by_an_unknown_metric_is_refused_before_the_first_step(job, tmp_path):
    with pytest.raises(UserError, match="validation_causal_accuracy"):
        blankverse.train(job("checkpoint.best=validation_causal_acuracy"))
    assert not (tmp_path / "run/metrics.jsonl").exists()
