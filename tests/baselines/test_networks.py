"""Bengio's network and ELMo. What they share with other objectives is in the contract."""

import json
import math
import pkgutil

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import log_softmax

import blankverse
from blankverse import plugins
from blankverse.baselines.elmo.char_cnn import make_byte_table
from blankverse.baselines.elmo.device import sample_zipf_ids, sampled_cross_entropy
from blankverse.configs.loader import with_overrides
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.data_pipeline.tokenizers.vocabularies import count_vocabulary
from blankverse.models.context import Context
from blankverse.models.embeddings import Tokens
from blankverse.models.logits import Logits
from blankverse.models.parameters import AbstractModel
from blankverse.models.weights import unpadded_shapes
from blankverse.objectives.registry import Objective
from tests.support import cli, random_params, raw_rows, tiny_config


def pack_row(*documents, length):
    parts = [(ids, np.full(len(ids), at), np.arange(len(ids))) for at, ids in enumerate(documents, 1)]
    arrays = (np.concatenate(own).astype(np.int32) for own in zip(*parts, strict=True))
    return Tokens(*(np.pad(array, (0, length - len(array)))[None] for array in arrays))


@pytest.mark.parametrize(("objective", "size"), [("nplm", 14_150), ("direct nplm", 26_150)])
def test_bengios_network_has_his_parameters_and_his_formula(objective, size):
    abstract_model = AbstractModel(Objective.of(tiny_config(objective, "model.width=50")).device_half(100))
    assert sum(map(math.prod, unpadded_shapes(abstract_model.param_specs, 100).values())) == size
    params, ids = random_params(abstract_model), np.arange(10, 19)
    logits = jax.jit(
        lambda params: abstract_model.bind(params).logits(pack_row(ids[:2], ids, length=12), context=Context())
    )
    vectors = np.concatenate([np.zeros((3, 30)), params["backbone.tokens"][ids]])
    x = np.stack([vectors[at : at + 4][::-1].ravel() for at in range(len(ids))])
    hidden, table = np.tanh(x @ params["backbone.hidden.kernel"] + params["backbone.hidden.bias"]), params["head.table"]
    expected = params["head.bias"] + hidden @ table[:, :50].T + (x @ table[:, 50:].T if size > 20_000 else 0)
    np.testing.assert_allclose(logits(params)[0, 2:11], expected[:, :100], atol=1e-4)


def elmo_in_pytorch(params, words):
    """Its layers' states, from PyTorch's convolutions and projected LSTMs. The weights are too small to be clipped."""
    own = {name.removeprefix("backbone."): torch.tensor(value) for name, value in params.items()}

    def linear(name, x):
        return x @ own[f"embeddings.{name}.kernel"] + own[f"embeddings.{name}.bias"]

    symbols = torch.tensor([[257, *(byte + 1 for byte in word[:6]), 258, *[0] * 6][:8] for word in words])
    embedded, pooled = own["embeddings.symbols"][symbols].mT, []
    for at in range(3):
        kernel = own[f"embeddings.filters.{at}.kernel"].reshape(at + 1, 16, -1).permute(2, 1, 0)
        pooled.append(torch.conv1d(embedded, kernel, own[f"embeddings.filters.{at}.bias"]).amax(-1))
    x = torch.cat(pooled, -1).relu()
    for at in range(2):
        changed, gate = linear(f"highways.{at}", x).chunk(2, -1)
        x = torch.lerp(x, changed.relu(), (gate - 2).sigmoid())
    halves = []
    for name, order in (("forward", range(len(words))), ("backward", range(len(words))[::-1])):
        states = [linear("projection", x)[order]]
        for layer in range(2):
            kernel, recurrent, projection, bias = (
                own[f"encoder.{name}.{part}"][layer].t()
                for part in ("input.kernel", "recurrent.kernel", "projection.kernel", "input.bias")
            )
            lstm, gates = torch.nn.LSTM(16, 128, proj_size=16), torch.arange(512).reshape(4, -1)[[0, 2, 1, 3]].ravel()
            weights = kernel[gates], recurrent[gates], bias[gates], torch.eye(4)[1].repeat_interleave(128), projection
            lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))
            states.append(lstm(states[-1])[0] + states[-1] * layer)
        halves.append(torch.stack(states)[:, order])
    return torch.cat(halves, -1).detach().numpy()


def test_elmo_spells_any_word_and_equals_pytorchs_layers():
    tokenizer = count_vocabulary(["the cat sat sleepily"], "words-or-bytes", 400, ["pad"])
    abstract_model = AbstractModel(Objective.of(tiny_config("elmo")).device_half(len(tokenizer)))
    params = {name: 0.6 * value for name, value in random_params(abstract_model).items()}
    params["backbone.embeddings.spellings"] = make_byte_table(tokenizer, params["backbone.embeddings.spellings"].shape)
    text = "the naïve cat ox sleepily unhurriedly"
    ids = np.array([tokenizer["bos"], *tokenizer.encode(text), tokenizer["eos"]])
    row = pack_row(ids[:5], ids, length=40)
    states = jax.jit(lambda params: abstract_model.bind(params).backbone.hidden_states(row, Context()))(params)
    expected = elmo_in_pytorch(params, [b"\xff<s>", *text.encode().split(), b"\xff</s>"])
    words = np.repeat(range(8), [1, 1, 7, 1, 3, 1, 12, 1])
    np.testing.assert_allclose(np.array(states)[:, 0, 5 : 5 + len(ids)], expected[:, words], atol=1e-5)


def test_elmos_targets_are_words_and_a_rows_cut_is_none():
    tokenizer = count_vocabulary(["the cat"], "words-or-bytes", 400, ["pad"])
    host = Objective.of(tiny_config("elmo", "data.seq_len=12")).host_half(tokenizer)
    rows = raw_rows(host.row_shape, [tokenizer.encode_all(["the ox cat", "cat the cat"])] * 2)
    rows.previous[1] = 5
    arrays, pieces = host.make_batch(rows).arrays, dict(enumerate(tokenizer.pieces())) | {NO_TOKEN: "-"}
    forward, backward = (
        [" ".join(pieces[one].strip("▁") for one in row) for row in arrays[name]] for name in ("forward", "backward")
    )
    assert forward == ["the <unk> cat - - </s> - cat the cat - -"] * 2
    assert backward == [f"- {first} the - - <unk> cat - <s> cat the cat" for first in ("<s>", "-")]
    with pytest.raises(blankverse.UserError, match="words-or-bytes"):
        host.check_sample(raw_rows(host.row_shape, [[tokenizer.encode("ox ox ox")]]))


def test_the_sampled_softmax_estimates_the_full_one():
    rng = np.random.default_rng(0)
    hidden, table, bias = (jax.numpy.asarray(rng.normal(0, 0.6, shape)) for shape in ((2, 5, 8), (128, 8), (128,)))
    logits, targets = Logits(hidden, table, bias, 100, 16), rng.integers(0, 100, (2, 5))
    context = Context(row_keys=np.arange(4, dtype=np.uint32).reshape(2, 2))
    estimate = jax.jit(lambda: sampled_cross_entropy(logits, targets, 50_000, context))()
    exact = -np.take_along_axis(log_softmax((hidden @ table.T + bias)[..., :100], -1), targets[..., None], -1)
    np.testing.assert_allclose(estimate, exact[..., 0], atol=0.05)


def test_the_sampler_reaches_the_rarest_words_of_a_huge_vocabulary():
    size, draws = 2**21, 4 * 10**6
    ids = np.asarray(sample_zipf_ids(jax.random.key(0), draws, size))
    probs = np.log1p(1 / np.arange(size // 2 + 1, size + 1)) / math.log(size + 1)
    assert ids.min() == 0 and ids.max() < size
    assert len(np.unique(ids[ids >= size // 2])) == pytest.approx(-np.expm1(-draws * probs).sum(), rel=0.01)


def test_a_transformers_settings_and_objectives_are_refused():
    for overrides, message in (
        (["model.heads=4"], "model.heads.*effect"),
        (["model.ffn_dropout=0.1"], "model.ffn_dropout.*effect"),
        (["objective.name=causal"], "model.stack=decoder"),
    ):
        with pytest.raises(blankverse.UserError, match=message):
            blankverse.load_config("nplm-tiny", overrides)
    with pytest.raises(blankverse.UserError, match=r"model\.word_bytes.*effect"):
        blankverse.load_config("gpt-tiny", ["model.word_bytes=9"])


def test_a_key_of_another_stack_is_dropped_unless_the_user_changes_it(tmp_path):
    plain = blankverse.load_config("gpt-tiny")
    assert blankverse.load_config("gpt-tiny", ["model.word_bytes=48"]) == plain
    stored = plain.model_dump(mode="json")
    stored["model"] |= {"filters": [4, 4], "word_bytes": 9}
    (tmp_path / "stored.yaml").write_text(json.dumps(stored))
    assert blankverse.load_config(tmp_path / "stored.yaml") == blankverse.Config(**stored) == plain
    changed = blankverse.load_config("elmo-tiny", ["objective.name=causal", "model.preset=llama", "model.heads=4"])
    assert changed.model.is_transformer and "filters" not in changed.model_dump()["model"]
    assert blankverse.load_config("elmo-tiny").model_dump()["model"]["word_bytes"] == 14
    for override, message in (
        ("model.word_byts=9", r"word_byts.*model\.word_bytes"),
        ("model.word_bytes=0", r"model\.word_bytes=0"),
        ("model.stack=lsmt", r"lsmt.*lstm\?"),
    ):
        with pytest.raises(blankverse.UserError, match=message):
            blankverse.load_config("elmo-tiny", [override])


@pytest.mark.parametrize("stack", plugins.STACKS)
def test_every_import_path_of_a_plug_in_resolves(stack):
    assert all(callable(pkgutil.resolve_name(path)) for path in plugins.STACKS[stack] if path)


def test_a_task_reads_elmos_layers_and_refuses_bengios_network():
    config = with_overrides(tiny_config("elmo"), ["objective.name=classify", "objective.labels=[a, b]"])
    assert AbstractModel(Objective.of(config).device_half(100)).param_specs["mix.weights"].shape == (3,)
    with pytest.raises(blankverse.UserError, match=r"model\.stack=window"):
        Objective.of(with_overrides(tiny_config("nplm"), ["objective.name=classify"]))


def write_lines(path, count=60):
    path.write_text("".join(f"the {one} {two}\n" for one, two in [("cat", "purrs"), ("dog", "barks")] * count))
    return path


SHORT = ["data.seq_len=16", "train.batch_size=4", "train.steps=60", "optimizer.learning_rate=2e-2", "log.peak_tflops=1"]


@pytest.mark.slow
def test_bengios_network_is_scored_alone_and_with_a_trigram_and_writes_and_exports(tmp_path):
    text, (run, trigram) = write_lines(tmp_path / "text.txt"), (tmp_path / name for name in ("run", "trigram"))
    assert cli("train", "nplm-tiny", f"data.files={text}", f"run.dir={run}", *SHORT).exit_code == 0
    cli("train", "ngram-tiny", f"data.files={text}", f"run.dir={trigram}", "objective.smoothing=add-k")
    (test := tmp_path / "test.txt").write_text("the dog purrs\nthe yak\n")
    alone, mixed = (
        json.loads(cli("eval", run, "--data", test, "--json", *more).stdout)
        for more in ([], ["--interpolate", trigram, "--weight", 0.3])
    )

    network, ngrams = blankverse.load(run), blankverse.load(trigram)
    each = []
    for ids in network.tokenizer.encode_all(test.read_text().splitlines()):
        logits = network.logits(pack_row([network.tokenizer["bos"], *ids], length=4))[0]
        for at, target in enumerate([*ids, network.tokenizer["eos"]]):
            each.append(np.exp([log_softmax(logits[at])[target], ngrams.next_log_probs(ids[:at])[target]]))
    assert alone["tokens"] == mixed["tokens"] == 7
    assert alone["loss"] == pytest.approx(-np.log(np.array(each)[:, 0]).mean(), rel=1e-4)
    assert mixed["loss"] == pytest.approx(-np.log(np.array(each) @ [0.7, 0.3]).mean(), rel=1e-4)

    assert blankverse.generate(run, "the dog").text == " barks"
    blankverse.export(run, tmp_path / "out")
    exported = load_file(tmp_path / "out/weights.safetensors")["backbone.tokens"]
    assert np.array_equal(exported, network.params["backbone.tokens"][: len(network.tokenizer)])


@pytest.mark.wide
def test_elmo_writes_embeds_is_probed_and_is_fine_tuned_on_words_that_it_never_saw(tmp_path):
    text, run, rng = write_lines(tmp_path / "text.txt"), tmp_path / "run", np.random.default_rng(0)
    assert cli("train", "elmo-tiny", f"data.files={text}", f"run.dir={run}", *SHORT).exit_code == 0
    assert blankverse.generate(run, "the dog").text == " barks"
    assert blankverse.evaluate(run, text).keys() >= {"forward_loss", "backward_loss"}
    assert cli("embed", run, "--data", text, "--layers", "all", "--out", tmp_path / "vectors").exit_code == 0
    assert np.load(tmp_path / "vectors/vectors.npy").shape == (120, 3 * 128)

    for name in ("train", "dev"):
        examples = [("".join(rng.choice(list("abcde"), 4)), rng.choice(["ing", "ous"])) for _ in range(200)]
        lines = [json.dumps({"text": f"the {stem}{ending} cat", "label": ending}) for stem, ending in examples]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    files = ["--task", "classify", "--train", tmp_path / "train.jsonl", "--dev", tmp_path / "dev.jsonl"]
    probed = json.loads(cli("probe", run, *files, "--out", tmp_path / "probe", "--json").stdout)
    assert len(probed["mix"]) == 3
    tuned = blankverse.finetune(run, "classify", files[3], files[5], tmp_path / "tuned", epochs=10)
    assert tuned.scores["accuracy"] > 0.95
    assert np.abs(load_file(tuned.export / "weights.safetensors")["mix.weights"]).max() > 0
    assert blankverse.load(tuned.run_dir).config.data.seq_len > blankverse.load(run).config.data.seq_len
