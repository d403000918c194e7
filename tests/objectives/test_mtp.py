import copy
import json
import math

import jax
import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import UserError
from blankverse.huggingface.families import select_family
from blankverse.huggingface.writer import write_model
from blankverse.models.weights import Weights, unpadded_shapes
from blankverse.objectives.registry import Objective
from tests.support import (
    Rig,
    cli,
    random_documents,
    random_params,
    read_metrics,
    short_run,
    tiny_config,
    uneven_rows,
    write_corpus,
)

LLAMA = ["model.preset=llama", "objective.depth=3"]
kinds = pytest.mark.parametrize("heads", ["parallel", "sequential"])


def in_transformers(rig, params, folder, layers):
    """The Llama that has these parameters, with `layers` in place of its stack."""
    model, size = rig.config.sized_model(), len(rig.tokenizer)
    shapes = unpadded_shapes(rig.steps.abstract_model.param_specs, size)
    own = {name: params[name][: shape[0]] for name, shape in shapes.items() if "extra_heads" not in name} | layers
    model = model.model_copy(update={"layers": len(own["backbone.decoder.layers.ffn_norm.scale"])})
    weights = Weights(
        {name: one.shape for name, one in own.items()}, lambda name, at: own[name][... if at is None else at]
    )
    folder.mkdir()
    write_model(folder, select_family(model, "causal-lm", rig.tokenizer), model, weights, rig.tokenizer)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@kinds
@torch.no_grad()
def test_each_depths_loss_is_that_of_pytorch_on_each_document_alone(heads, tmp_path):
    rig, documents = Rig("mtp", *LLAMA, f"objective.heads={heads}"), random_documents([1, 2, 3, 9])
    params, batch = random_params(rig.steps.abstract_model), rig.batch([documents])
    sums = jax.device_get(rig.steps.evaluate(*rig.place(params, batch))).terms

    main, extras = in_transformers(rig, params, tmp_path / "main", {}), []
    for at in range(3):
        prefix = f"extra_heads.{at}.block."
        block = {name.replace(prefix, "backbone.decoder."): one for name, one in params.items() if prefix in name}
        extras.append(in_transformers(rig, params, tmp_path / str(at), block))
    expected = np.zeros((4, 2))
    for document in documents:
        ids = torch.tensor([[rig.tokenizer["bos"], *document, rig.tokenizer["eos"]]])
        output = main(ids[:, :-1], output_hidden_states=True)
        trunk, state = output.hidden_states[-2:]
        for depth in range(min(4, len(document) + 1)):
            count = len(document) + 1 - depth
            if depth and heads == "parallel":
                output = extras[depth - 1](inputs_embeds=trunk[:, :count])
            elif depth:
                join = {
                    name.split(".")[-2]: torch.tensor(one)
                    for name, one in params.items()
                    if f"{depth - 1}.join" in name
                }
                sides = {"state_norm": state[:, :count], "token_norm": main.model.embed_tokens(ids[:, depth:-1])}
                normed = [torch.nn.functional.rms_norm(x, [32], join[name], 1e-6) for name, x in sides.items()]
                output = extras[depth - 1](
                    inputs_embeds=torch.cat(normed, -1) @ join["projection"], output_hidden_states=True
                )
                state = output.hidden_states[-1]
            loss = torch.nn.functional.cross_entropy(output.logits[0], ids[0, depth + 1 :], reduction="sum")
            expected[depth] += loss.item(), count
    np.testing.assert_allclose([sums[term] for term in ("causal", "depth1", "depth2", "depth3")], expected, rtol=1e-5)

    uniform = rig.evaluate({name: np.zeros_like(one) for name, one in params.items()}, batch)["loss"]
    assert uniform == pytest.approx((4 if heads == "parallel" else 1.3) * math.log(len(rig.tokenizer)), rel=1e-5)


@pytest.mark.wide
@kinds
def test_memory_does_not_grow_by_a_logits_array_for_each_head(heads):
    def temporaries(depth):
        shape = ["model.min_vocab_size=16384", "data.seq_len=128", "model.loss_chunk=128", "model.layers=1"]
        rig = Rig("mtp", f"objective.heads={heads}", f"objective.depth={depth}", *shape)
        return rig.steps.update.memory_analysis().temp_size_in_bytes

    assert (temporaries(4) - temporaries(1)) / 3 < 0.25 * (8 * 128 * 16384 * 4)


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """FIM, MTP, packing, a mixture and accumulation together."""
    folder = tmp_path_factory.mktemp("mtp")
    write_corpus(folder / "other.jsonl", seed=1)
    settings = [
        f"data.sources={{code: {{files: {corpus}}}, prose: {{files: {folder / 'other.jsonl'}}}}}",
        *("objective.fim_rate=0", "objective.fim_rates.code=0.9", "objective.weight_until=2", "train.microbatches=2"),
        *("model.width=32", "model.layers=1", "data.seq_len=32", "data.vocab_size=420", "data.holdout=0.1"),
        *("train.steps=4", "train.batch_size=16", "log.every=1", "log.peak_tflops=1", f"run.dir={folder / 'run'}"),
    ]
    blankverse.train(blankverse.load_config("mtp-deepseek-tiny", settings))
    return folder / "run"


def test_the_weight_follows_its_schedule_and_each_depth_is_logged(run):
    lines = read_metrics(run)
    for line, weight in zip(lines, [0.3, 0.3, 0.1, 0.1], strict=True):
        assert line["loss"] == pytest.approx(line["causal_loss"] + weight * line["depth1_loss"])
        assert {"causal_accuracy", "depth1_accuracy", "causal_loss/middle", "loss/code", "loss/prose"} <= line.keys()
    assert "validation_causal_loss/middle/code" in lines[-1] and "validation_causal_loss/middle/prose" not in lines[-1]
    assert lines[-1]["dropped_tokens"] > 0


@pytest.mark.wide
def test_the_step_uses_the_weight_of_its_own_number():
    config = tiny_config("mtp", "objective.depth=1", "objective.final_weight=0", "objective.weight_until=5")
    for step, moves in ((5, True), (6, False)):
        weight = json.dumps(Objective.of(config).at(step).settings.weight)
        rig = Rig("mtp", "objective.depth=1", f"objective.weight={weight}", "optimizer.weight_decay=0")
        state = rig.steps.initialize(0)
        before = jax.device_get(copy.deepcopy(state.params))
        state, _ = rig.update(state, rig.place(before, rig.batch(uneven_rows(rig)))[1], 1e-2, step)
        assert any((state.params[name] != before[name]).any() for name in before if "extra_heads" in name) == moves


def test_the_trunk_exports_as_a_causal_model_and_the_heads_come_back(run, corpus, tmp_path):
    result = blankverse.export(run, tmp_path / "out", verify=True)
    assert (result.architecture, result.dropped) == ("LlamaForCausalLM", ())
    original, imported = blankverse.load(run), blankverse.load(tmp_path / "out")
    assert imported.config.objective == original.config.objective and imported.params.keys() == original.params.keys()
    size = len(original.tokenizer)
    assert all(np.array_equal(imported.params[name][:size], one[:size]) for name, one in original.params.items())
    assert (
        blankverse.export(tmp_path / "out", tmp_path / "again", verify=False).extra_heads_file
        == "extra_heads.safetensors"
    )
    blankverse.export(run, tmp_path / "again", overwrite=True, verify=False)

    figures = blankverse.evaluate(tmp_path / "out", corpus, max_tokens=100)
    assert math.log(figures["perplexity"]) == pytest.approx(figures["causal_loss"]) == pytest.approx(figures["loss"])
    answer = cli("generate", tmp_path / "out", "--prompt", "the sh", "--suffix", " north", "--speculative", "--json")
    assert json.loads(answer.stdout)["drafted"] > 0

    refusal = cli("eval", tmp_path / "out", "--data", corpus, "objective.heads=parallel").stderr
    assert "no weights" in refusal and "extra_heads" in refusal
    deeper = [
        *short_run(corpus, tmp_path / "deeper", trains_tokenizer=False),
        f"model.init_from={tmp_path / 'out'}",
        "data.seq_len=32",
        "train.steps=0",
    ]
    assert "Newly initialized: extra_heads.0" in cli("train", "mtp-tiny", *deeper).stdout

    heads, described = tmp_path / "out/extra_heads.safetensors", tmp_path / "out/blankverse.json"
    stored = json.loads(described.read_text())
    for changed, message in [
        ({"format_version": 2}, "blankverse.json.*newer"),
        ({"objective": {"name": "os:system"}}, "blankverse.json.*os:system"),
        ({"objective": 3}, "blankverse.json.*describe"),
        ({"objective": {"name": "mdlm"}}, "blankverse.json.* fit "),
        ({"objective": stored["objective"] | {"depth": 2}}, "extra_heads.safetensors.*extra_heads.1"),
    ]:
        described.write_text(json.dumps(stored | changed))
        with pytest.raises(UserError, match=message):
            blankverse.load(tmp_path / "out")
    described.write_text(json.dumps(stored))
    heads.unlink()
    assert "--speculative" in cli("generate", tmp_path / "out", "--speculative").stderr
