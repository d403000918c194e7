"""What every registered objective must satisfy. Each test rules out a fault that would be silent."""

import math

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import blankverse
from blankverse.configs.model import all_presets
from blankverse.data_pipeline.rows import RawRows
from blankverse.models.context import Context
from blankverse.objectives import registry
from blankverse.objectives.device_half import tokens_of
from blankverse.parallel.mesh import place_batch
from blankverse.trainer.inputs import open_inputs
from tests.support import (
    SMALL_NETWORKS,
    VARIANTS,
    WORDS,
    Rig,
    assert_trees_close,
    emulated,
    random_documents,
    read_metrics,
    repeatable,
    rewind,
    shared_rig,
    tiny_config,
    uneven_rows,
    uses_a_backend,
)

DROPOUT = ["model.dropout=0.1", "model.ffn_dropout=0.1", "model.attention_dropout=0.1"]
NOISY = [*DROPOUT, "train.z_loss=1e-3"]

EVERY = [*sorted(registry.objectives()), *VARIANTS]
PLAINEST = {"encoder": "mlm", "decoder": "causal", "encoder-decoder": "span"}
# Each of these compiles little that another does not.
TWINS = {
    "sop",
    "prefix",
    "ul2 decoder",
    "disentangled rtd",
    "fim",
    "mtp",
    "llada",
    "sedd",
    "d3pm",
    "uniform d3pm",
    "diffusion-lm",
    "nplm",
    "direct nplm",
    "elmo",
    "sampled elmo",
}


def each_objective(wide):
    cases = [pytest.param(name, marks=[pytest.mark.wide] if name in wide else []) for name in EVERY]
    return pytest.mark.parametrize("objective", cases)


# A model with experts and a router that has state, whose rows are split between two devices.
EXPERTS = ["model.experts=4", "model.expert_width=64", "model.router=sigmoid"]
SCALED = [*EXPERTS, "mesh.context=2"]


def at_each_scale(*quick, scaled=()):
    """Give a test `objective` and `scale`, the settings that it adds. `make test` runs only the objectives named."""
    cases = [pytest.param(name, [], id=name, marks=() if name in quick else pytest.mark.wide) for name in EVERY]
    cases += [
        pytest.param(name, SCALED, id=f"{name}, scaled", marks=() if name in scaled else pytest.mark.wide)
        for name in EVERY
        if name.split()[-1] not in SMALL_NETWORKS
    ]
    return pytest.mark.parametrize(("objective", "scale"), cases)


def rig_at(scale, objective, *settings, build=Rig):
    return build(objective, *scale, *settings, **({"devices": 2} if scale else {}))


reads_any_mesh = pytest.mark.filterwarnings("ignore:Sharding info not provided")
STACKS = list(PLAINEST.values())
on_the_host_alone, compiling = each_objective(wide=()), at_each_scale(*set(EVERY) - TWINS, scaled=STACKS)
# For checks of what all objectives share, `make test` takes one of each stack, and ELECTRA's two.
compiling_much, of_each_stack = at_each_scale(*STACKS, "rtd", scaled=STACKS), at_each_scale(*STACKS, scaled=STACKS)


@at_each_scale("causal", "rtd", "span", scaled=STACKS)
def test_microbatches_and_devices_change_nothing_but_rounding(objective, scale):
    whole = shared_rig(objective, *(EXPERTS if scale else []), *NOISY)
    mesh = ["mesh.expert=2" if scale else "mesh.fsdp=2", "mesh.tensor=2"]
    split = Rig(objective, *scale, *NOISY, "train.microbatches=4", *mesh, devices=8 if scale else 4)
    params, batch = whole.random_params(), whole.batch(uneven_rows(whole))

    expected_gradient, expected = whole.gradient(params, batch)
    gradient, figures = split.gradient(params, batch)

    assert_trees_close(figures, expected, 1e-5)
    assert_trees_close(gradient, expected_gradient, 1e-5)


@compiling_much
def test_each_rows_part_of_a_term_is_the_term_of_that_row_alone(objective, scale):
    rig = rig_at(scale, objective)
    abstract_model, batch = rig.steps.abstract_model, rig.batch(uneven_rows(rig))
    model = abstract_model.bind(jax.device_put(rig.random_params()))

    @jax.jit
    def both(batch):
        def losses(rows):
            return model.losses(rows, Context(row_keys=rows["row_keys"]))

        alone = jax.lax.map(lambda row: losses(jax.tree.map(lambda field: field[None], row)).terms, batch)
        return losses(batch).by_row, alone

    with jax.set_mesh(rig.steps.mesh):
        assert_trees_close(*jax.device_get(both(batch)), 1e-5)


@pytest.mark.parametrize(
    "platform", ["cpu", "tpu", pytest.param("gpu", marks=pytest.mark.wide)], ids=["xla", "splash", "triton"]
)
@compiling
def test_packed_documents_do_not_see_each_other(objective, scale, platform):
    rig, attention = rig_at(scale, objective, "train.batch_size=1"), emulated(platform)
    batch = rig.batch([random_documents([6, 10])])
    sides = [tokens_of(batch, name.removesuffix("segments")) for name in batch if name.endswith("segments")]

    def variants(tokens):
        """The row; the row with the first document changed; the second document alone."""
        row = jax.tree.map(lambda array: array[0], tokens)
        changed = row._replace(ids=np.where(row.segments == 1, (row.ids + 1) % WORDS, row.ids))
        alone = jax.tree.map(lambda array: np.pad(array[row.segments == 2], (0, (row.segments != 2).sum())), row)
        return jax.tree.map(lambda *arrays: np.stack(arrays), row, changed, alone)

    abstract_model, inputs = rig.steps.abstract_model, [variants(side) for side in sides]
    forward = jax.jit(lambda params: abstract_model.bind(params).logits(*inputs, context=Context(attention=attention)))
    with jax.set_mesh(rig.steps.mesh):
        packed, changed, alone = np.asarray(forward(rig.random_params()))

    first, second = (inputs[-1].segments[0] == segment for segment in (1, 2))
    assert np.abs(changed[first] - packed[first]).max() > 1e-2
    np.testing.assert_array_equal(changed[second], packed[second])
    np.testing.assert_allclose(alone[: second.sum()], packed[second], atol=2e-5)
    used = {choice.backend.name for choice in attention.choices.values()}
    assert not uses_a_backend(objective) or {"cpu": "xla", "tpu": "splash", "gpu": "triton"}[platform] in used


def without_randomness(objective):
    """A negative pair is meant to hold another document."""
    return ["objective.negative_share=0", "objective.short_share=0"] if objective in ("nsp", "sop") else []


@on_the_host_alone
def test_no_target_lies_in_another_document(objective):
    rig, rng = Rig(objective, *without_randomness(objective)), np.random.default_rng(0)
    loader = rig.loader([3 * index + rng.integers(0, 3, rng.integers(1, 50)) for index in range(WORDS // 3)])
    packed_rows = 0
    for step in range(1, 9):
        arrays = loader.batch(step).arrays
        for row in range(loader.batch_size):
            views = rig.host.views({name: array[row] for name, array in arrays.items()})
            inputs, targets = views["inputs"], views["targets"]
            # A marked input may be a random replacement.
            shown = inputs.ids if inputs.marked is None else np.where(inputs.marked, WORDS, inputs.ids)
            for segment in range(1, inputs.segments.max() + 1):
                ids = np.concatenate([shown[inputs.segments == segment], targets.ids[targets.segments == segment]])
                assert len(set(ids[ids < WORDS] // 3)) == 1 or set(ids) <= {
                    rig.tokenizer.find("bos"),
                    rig.tokenizer["eos"],
                }
            packed_rows += inputs.segments.max() > 1
    assert packed_rows > 10


# For one row with a document of 20 tokens, and another with documents of 4 and 7.
COUNTS_BY_HAND = {
    "causal": {"causal": 21 + 5 + 8},
    "mlm": {"mlm": 3 + 2},  # 15% of 22, and of 6 + 9
    "rtd": {"generator": 3 + 2, "discriminator": 22 + 6 + 9},
    "span": {"span": (3 + 2) + (1 + 2) + (1 + 2)},  # noise, one sentinel and EOS
    "disentangled rtd": {"generator": 3 + 2, "discriminator": 22 + 6 + 9},
    "nsp": {"mlm": 3 + 2, "nsp": 2},  # 15% of 23, and of 6 + 10; four tokens are one sentence
    "sop": {"mlm": 3 + 2, "sop": 2},
    "sbo": {"mlm": 4 + 3, "sbo": 4 + 3},  # rounded up
    "plm": {"plm": 4 + 2},  # a sixth of 22, and of 15
    # Cut at the middle, where every draw is a half.
    "prefix": {"prefix": (10 + 1) + (2 + 1) + (3 + 1)},
    "prefix decoder": {"prefix": (21 - 11) + (5 - 3) + (8 - 4)},
    "ul2": {"ul2": (10 + 3 + 1) + (2 + 1 + 1) + (4 + 1 + 1)},  # the third denoiser: half, in spans of three
    "ul2 decoder": {"ul2": (10 + 3 + 1) + (2 + 1 + 1) + (4 + 1 + 1)},
    "fim": {"fim": 21 + 5 + 8},  # a draw of a half is not under the rate
    "mtp": {"causal": 34, "depth1": 34 - 3, "depth2": 34 - 6, "depth3": 34 - 9},
    "sequential mtp with fim": {"causal": 24 + 8 + 11, "depth1": 43 - 3, "depth2": 43 - 6},
    **{name: {name.split()[-1]: 20 + 4 + 7} for name in ("mdlm", "llada", "sedd", "d3pm", "uniform d3pm")},
    "block-diffusion": {"block_diffusion": 20 + 4 + 7},
    "diffusion-lm": {"diffusion_lm": 20 + 4 + 7},
    **{name: {"nplm": 21 + 5 + 8} for name in ("nplm", "direct nplm")},
    **{name: {"forward": 21 + 5 + 8, "backward": 21 + 5 + 8} for name in ("elmo", "sampled elmo")},
}


@pytest.mark.parametrize("pad", ["<pad>", "</s>", None], ids=["own pad", "pad is EOS", "no pad"])
@on_the_host_alone
def test_padding_is_not_guessed_from_an_id(objective, pad, monkeypatch):
    monkeypatch.setattr(RawRows, "uniform", lambda rows, _, count: np.full((len(rows), count), 0.5))
    monkeypatch.setattr(RawRows, "spread", lambda rows, _: np.full(len(rows), 2.5 / 7))
    rig = Rig(objective, *without_randomness(objective), pad=pad)
    zeros = [np.zeros(length, int) for length in (20, 4, 7)]  # Id 0 is a word.
    batch = rig.batch([zeros[:1], zeros[1:]])
    assert {name: int(count) for name, count in rig.steps.model.counts(batch).items()} == COUNTS_BY_HAND[objective]


@compiling
def test_the_ids_in_padding_do_not_matter(objective, scale):
    rig = rig_at(scale, objective, build=shared_rig)
    params, batch = rig.random_params(), rig.batch(uneven_rows(rig))
    scribbled = dict(batch)
    for name in (name for name in batch if name.endswith("inputs")):
        scribbled[name] = np.where(batch[name.replace("inputs", "segments")] > 0, batch[name], 7)
    assert rig.evaluate(params, scribbled) == rig.evaluate(params, batch)


def _presets():
    """Every preset under the plainest objective that trains it, and the others on their usual preset."""
    for preset, settings in all_presets().items():
        if settings["stack"] in PLAINEST:
            yield {"electra": "rtd", "xlnet": "plm"}.get(preset, PLAINEST[settings["stack"]]), preset
    for name in sorted(set(EVERY) - {"rtd", "plm", *PLAINEST.values()}):
        yield pytest.param(name, tiny_config(name).model.preset, marks=pytest.mark.wide)


@pytest.mark.parametrize("tied", ["true", pytest.param("false", marks=pytest.mark.wide)])
@pytest.mark.parametrize("width", [pytest.param(32, marks=pytest.mark.wide), 1024])
@pytest.mark.parametrize(("name", "preset"), list(_presets()))
def test_the_first_loss_is_near_uniform(name, preset, width, tied):
    shape = [f"model.width={width}", f"model.tied_head={tied}", "model.layers=1", "model.ffn_width=64"]
    rig = Rig(name, f"model.preset={preset}", *shape)
    rng = np.random.default_rng(0)  # Drawn here from the param_specs, which spares a compilation.
    declared = rig.steps.abstract_model.param_specs
    params = {key: one.mean + one.std * rng.standard_normal(one.shape, np.float32) for key, one in declared.items()}
    figures = rig.evaluate(params, rig.batch(uneven_rows(rig)))
    terms = [value for key, value in figures.items() if key.endswith("_loss")]
    assert max(terms) < 2 * math.log(len(rig.tokenizer))


@compiling
def test_every_parameter_gets_a_gradient(objective, scale):
    rig = rig_at(scale, objective, *NOISY, build=shared_rig)
    gradient, _ = rig.gradient(rig.random_params(), rig.batch(uneven_rows(rig)))
    for name, value in gradient.items():
        # A softmax ignores what is added to all its scores, so the keys' bias has none by right.
        if not name.endswith("key.bias"):
            layers = value if rig.steps.abstract_model.param_specs[name].stacked else [value]
            assert min(np.abs(layer).max() for layer in layers) > 1e-6, name


@pytest.mark.slow
@of_each_stack
def test_a_planted_pattern_is_learned(objective, scale):
    """Each document repeats one of 8 words, so a model that ignores context can do no better than ln 8."""
    # Order shows only in a product of a word and its place, which small weights are slow to find.
    own = ["model.init_std=0.1"] if objective == "sop" else []
    if objective in PLAINEST.values():
        own.append("model.ffn_width=32")
    rig = rig_at(scale, objective, "model.width=64", *own)
    documents = [np.full(300, index % 8) for index in range(40)]
    if objective in ("nsp", "sop"):  # Two sentences, of which only the second has words over 7.
        documents = [np.repeat([index % 8, index % 8 + 8], 4) for index in range(1500)]
    loader = rig.loader(documents, holdout=2400)
    state = rig.initial_state()
    before, last = rig.validate(loader, state.variables), 180 if objective in PLAINEST.values() else 300
    for step in range(1, last + 1):
        rate = 3e-3 * min(1, step / 30, (last + 1 - step) / 50)  # Or the last step may fall on a spike.
        state, _ = rig.update(state, place_batch(loader.batch(step).arrays, rig.steps.mesh), rate, 1)
    after = rig.validate(loader, state.variables)
    for term in (name for name in after if name.endswith("_loss")):
        assert after[term] < min(before[term], math.log(8)) / 2, term


@pytest.mark.parametrize("scan", ["true", pytest.param("false", marks=pytest.mark.wide)])
@at_each_scale("mlm")
def test_weight_decay_shrinks_the_documented_roles(objective, scale, scan):
    rig = rig_at(scale, objective, f"model.scan={scan}")
    params = rig.random_params()
    placed, no_targets = rig.place(params, rig.batch([]))
    state = rig.initial_state()
    state, outcome = rig.update(state._replace(params={name: placed[name] for name in state.params}), no_targets, 0.5)

    assert outcome.grad_norm == 0
    assert rig.metrics(outcome.sums)["loss"] == 0
    for name, value in state.params.items():
        decays = name.endswith((".kernel", ".tokens", ".positions", ".types", ".query", ".symbols", "head.table"))
        np.testing.assert_allclose(value, params[name] * (1 - 0.5 * 0.1 * decays), rtol=1e-6, err_msg=name)


@compiling_much
def test_evaluation_depends_on_neither_batch_size_nor_earlier_calls(objective, scale):
    documents = random_documents([50, *range(5, 57, 4)])
    results = []
    for batch_size in (4, 8):
        rig = (
            rig_at(scale, objective, "train.batch_size=4", build=shared_rig)
            if batch_size == 4
            else rig_at(scale, objective, build=shared_rig)
        )
        loader = rig.loader(documents, holdout=sum(map(len, documents[1:])), seed=batch_size)
        params, _ = rig.place(rig.random_params(), rig.batch([]))
        first, second = (rig.validate(loader, params) for _ in range(2))
        assert first == second
        counts = [rig.steps.model.counts(batch.arrays) for batch in loader.validation(1000)[""]]
        results.append((first, jax.tree.map(lambda *values: int(sum(values)), *counts)))
    assert len(documents[1:]) == 13
    assert results[0][1] == results[1][1]
    assert_trees_close(results[0][0], results[1][0], 1e-5)


@at_each_scale("mlm", scaled=["mlm"])
@pytest.mark.usefixtures("own_steps")
@reads_any_mesh
def test_resuming_is_exact_and_the_step_is_traced_once(objective, scale, use_devices, job, tmp_path, monkeypatch):
    use_devices(2 if scale else 1)
    # A decoder's UL2 row holds the least text, and the run must pass the end of an epoch.
    settings = [*DROPOUT, "data.holdout=0.4"] if objective == "ul2 decoder" else DROPOUT
    config = job(*scale, *settings, objective=objective)
    device_class, traces = type(registry.Objective.of(config).device_half(128)), []
    losses = device_class.losses

    def counted(self, batch, context):
        traces.append(context.training)
        return losses(self, batch, context)

    monkeypatch.setattr(device_class, "losses", counted)
    blankverse.train(config)
    assert traces == [True, False]

    rewind(tmp_path / "run", tmp_path / "resumed", step=4)
    blankverse.train(job(*scale, *settings, objective=objective, name="resumed"))

    unbroken, resumed = (read_metrics(tmp_path / name) for name in ("run", "resumed"))
    assert unbroken[3]["epoch"] < 1 < unbroken[-1]["epoch"]
    assert repeatable(resumed) == repeatable(unbroken)
    for part in ("params", "optimizer"):
        one, other = (
            ocp.load(tmp_path / name / "checkpoints/12", checkpointable_name=part) for name in ("run", "resumed")
        )
        assert_trees_close(other, one, 0)


PHASED = [
    "train.ramp_from=4",
    "train.ramp_steps=2",
    "phases=[{steps: 3}, {steps: 2, data.seq_len: 48, train.batch_size: 4}, {optimizer.schedule: cooldown}]",
    "train.steps=6",
]


@at_each_scale("causal")
@reads_any_mesh
def test_resuming_is_exact_during_a_ramp_and_before_at_and_after_a_boundary(
    objective, scale, use_devices, job, tmp_path
):
    use_devices(2 if scale else 1)

    def train(name):
        blankverse.train(job(*scale, *PHASED, *DROPOUT, "checkpoint.every=1", objective=objective, name=name))
        trees = (
            ocp.load(tmp_path / name / "checkpoints/6", checkpointable_name=one) for one in ("params", "optimizer")
        )
        return repeatable(read_metrics(tmp_path / name)), {key: x for tree in trees for key, x in tree.items()}

    lines, state = train("run")
    assert [(line["phase"], line["batch_size"]) for line in lines] == [(1, 4), (1, 4), (1, 8), (2, 4), (2, 4), (3, 4)]
    for step in (1, 2, 3, 4):
        rewind(tmp_path / "run", tmp_path / str(step), step)
        resumed_lines, resumed_state = train(str(step))
        assert resumed_lines == lines
        assert_trees_close(resumed_state, state, 0)


@on_the_host_alone
def test_each_phases_batches_are_the_same_however_hosts_split_them(objective, job):
    inputs = open_inputs(registry.Objective.of(job(*PHASED, objective=objective)), None)
    for step in range(1, 7):
        loader = inputs.at(step).loader
        whole = loader.batch(step).arrays
        rows = range(len(whole["segments"]))
        parts = [loader.training(step, step, slice(row, row + 1))[0].arrays for row in rows]
        assert_trees_close({name: np.concatenate([part[name] for part in parts]) for name in whole}, whole, 0)


@on_the_host_alone
def test_a_batch_is_the_same_however_hosts_split_it(objective):
    loader = Rig(objective).loader(random_documents(range(1, 60, 3)))
    whole = loader.batch(3).arrays
    for hosts in ([slice(0, 4), slice(4, 8)], [slice(row, row + 1) for row in range(8)]):
        parts = [loader.batch(3, rows).arrays for rows in hosts]
        assert_trees_close({name: np.concatenate([part[name] for part in parts]) for name in whole}, whole, 0)
    assert_trees_close(loader.batch(3, slice(1, None, 2)).arrays, {name: whole[name][1::2] for name in whole}, 0)


@of_each_stack
def test_bfloat16_computes_close_to_float32_and_keeps_float32_gradients(objective, scale):
    exact, half = (
        rig_at(scale, objective, *NOISY, build=shared_rig),
        rig_at(scale, objective, *NOISY, "model.dtype=bfloat16"),
    )
    params, batch = jax.device_get(exact.initial_state().variables), exact.batch(uneven_rows(exact))
    # Rounding may change a token's experts, and so its gradient altogether. A large bias fixes them.
    params |= {name: x + np.array([0, 9, 9, 0], np.float32) for name, x in params.items() if "selection_bias" in name}
    (expected, expected_figures), (gradient, figures) = exact.gradient(params, batch), half.gradient(params, batch)

    assert {value.dtype.name for value in gradient.values()} == {"float32"}
    assert {case.dtype for case in half.steps.attention.choices} == (
        {"bfloat16"} if uses_a_backend(objective) else set()
    )
    assert figures["loss"] != expected_figures["loss"]
    assert figures["loss"] == pytest.approx(expected_figures["loss"], rel=1e-2)
    one, other = (np.concatenate([tree[name].ravel() for name in gradient]) for tree in (gradient, expected))
    assert np.linalg.norm(one - other) < 0.1 * np.linalg.norm(other)
