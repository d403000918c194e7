import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import blankverse
from blankverse import Tokens
from blankverse.inference import decode_loop
from blankverse.inference.text import Completion, TextCodec
from blankverse.inference.token_sampler import TokenSampler
from tests.huggingface.support import BOOK, PARTS, json_tokenizer, publish
from tests.inference.support import random_model
from tests.support import cli

PROMPTS = [BOOK[:60], "a", BOOK[5000:5030]]
CACHED = ("gpt2", "qwen2", "t5", "gemma2", "qwen3_moe")
MORE_CACHED = (
    "llama",
    "qwen3",
    "t5 1.1",
    "mistral",
    "smollm3",
    "gemma3_text",
    "olmo2",
    "olmo3",
    "starcoder2",
    "mt5",
    "t5gemma",
    "mixtral",
    "olmoe",
)


@functools.cache
def byte_level():
    return TextCodec(json_tokenizer("byte-level"), ((), ()))


def published(folder, name):
    theirs = publish(folder, name)
    return theirs, transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    publish(folder, "gpt2")
    return folder


@pytest.mark.parametrize(
    "name",
    [*CACHED, *(pytest.param(name, marks=pytest.mark.wide) for name in MORE_CACHED)],
)
def test_a_batch_of_greedy_outputs_is_what_transformers_gives_each_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_loop, "_MAX_PREFILL_CHUNK", 8)
    theirs, _ = published(tmp_path, name)
    model, prompts = blankverse.load(tmp_path), PROMPTS
    for prompt, ours in zip(prompts, blankverse.generate(model, prompts, max_new_tokens=14), strict=True):
        closing = [model.tokenizer["eos"]] if "t5" in name else []
        ids = torch.tensor([[*model.tokenizer.encode(prompt), *closing]])
        expected = theirs.generate(ids, max_new_tokens=14, do_sample=False, eos_token_id=model.tokenizer["eos"])
        assert ours.token_ids == expected[0, 1 if "t5" in name else ids.shape[1] :].tolist()
        assert ours.passes == len(ours.token_ids)


@pytest.mark.parametrize("objective", ["prefix decoder", "ul2 decoder"])
def test_a_prefix_decoder_reads_its_prompt_both_ways(objective, monkeypatch):
    monkeypatch.setattr(decode_loop, "_MAX_PREFILL_CHUNK", 2)
    model, words = random_model(objective, "model.preset=llama"), [5, 6, 7, 8, 9]
    monkeypatch.setattr(TextCodec, "encode_prompt", lambda *_: np.array(words))
    new = blankverse.generate(model, "five words", max_new_tokens=10).token_ids
    bos, eos, mode, gap = (model.tokenizer.find(name) for name in ("bos", "eos", "[S2S]", "<extra_id_0>"))
    prompt, forced = ([bos, mode, *words, gap, eos], [gap]) if objective == "ul2 decoder" else ([bos, *words], [])
    ids = np.array([prompt + forced + new])
    places = np.arange(ids.shape[1])[None]
    both_ways, causal = (
        model.logits(Tokens(ids, np.ones_like(ids), places, in_prefix=places < size))[0, -len(new) - 1 : -1]
        .argmax(-1)
        .tolist()
        for size in (len(prompt), 1)
    )
    assert new == both_ways != causal


@pytest.mark.parametrize(
    "sampler",
    [
        TokenSampler(0.7),
        TokenSampler(1.3, 5),
        TokenSampler(1.0, None, 0.6),
        TokenSampler(0.8, 20, 0.9),
        TokenSampler(1.0, 999, 1.0),
    ],
)
def test_temperature_top_k_and_top_p_are_those_of_transformers(sampler):
    logits = np.random.default_rng(0).normal(0, 2, (40, 300)).astype(np.float32)
    expected = transformers.TemperatureLogitsWarper(sampler.temperature)(None, torch.tensor(logits))
    for value, warper in (
        (sampler.top_k, transformers.TopKLogitsWarper),
        (sampler.top_p, transformers.TopPLogitsWarper),
    ):
        expected = expected if value is None else warper(value)(None, expected)
    probabilities = expected.softmax(-1).numpy()
    np.testing.assert_allclose(np.exp(jax.jit(jax.vmap(sampler.log_probs))(logits)), probabilities, atol=1e-6)
    if sampler.top_k == 20:
        draws = jax.jit(jax.vmap(sampler.choose, (None, 0)))(logits[0], jax.random.split(jax.random.key(0), 4000))
        np.testing.assert_allclose(np.bincount(draws, minlength=300) / 4000, probabilities[0], atol=0.025)


def test_a_seed_gives_the_same_text_streamed_or_not_and_a_stop_string_ends_it(gpt2):
    model, seen, options = blankverse.load(gpt2), [], {"max_new_tokens": 30, "temperature": 2.0}
    first, second = blankverse.generate(model, ["the"] * 2, **options, on_progress=seen.append)
    assert (
        first.token_ids != second.token_ids != blankverse.generate(model, ["the"] * 2, **options, seed=1)[1].token_ids
    )
    streamed = [one.text for one in seen if one.row == 0]
    assert streamed[-1] == first.text and all(map(str.startswith, streamed[1:], streamed))

    stop = first.text[20:26]
    stopped, other = blankverse.generate(model, ["the"] * 2, **options, stop=stop)
    assert (stopped.text, stopped.finish, other) == (first.text[: first.text.index(stop)], "stop", second)
    flags = ["generate", gpt2, "--prompt", "the", "--max-new-tokens", 30, "--temperature", 2]
    assert json.loads(cli(*flags, "--json").stdout)["token_ids"] == first.token_ids
    assert cli(*flags).stdout_bytes.decode() == first.text + "\n"


@given(
    st.lists(st.sampled_from(PARTS), max_size=10).map("".join),
    st.lists(st.sampled_from(["the ob", "🙂", "\n\t", "=="])),
)
def test_what_is_streamed_is_never_taken_back(text, stops):
    codec = byte_level()
    ids = codec.tokenizer.encode(text).tolist()
    completion, shown = Completion(codec, (), stops, (len(ids), "length"), continues=True), []
    for index in ids:
        completion.add([index])
        shown.append(completion.text)
    assert all(map(str.startswith, shown[1:], shown)) and text.startswith(completion.text)
    assert not any(stop in completion.text for stop in stops)
    assert completion.text == text or any(text[len(completion.text) :].startswith(stop) for stop in stops)


def test_sentinels_are_filled_by_name_and_one_with_no_answer_stays():
    codec, prompt = (
        TextCodec(json_tokenizer("unigram"), ((), ("eos",))),
        "The <extra_id_1> is\n<extra_id_0>. <extra_id_7>",
    )
    target = codec.encode_prompt("<extra_id_0> an object <extra_id_1> class <extra_id_2> more </s>").tolist()
    assert codec.fill_sentinels(prompt, codec.sentinel_fills(target)) == "The class is\n an object. <extra_id_7>"
    assert codec.decode(target[:-1], continues=False) == "<extra_id_0> an object<extra_id_1> class<extra_id_2> more"


def test_a_mask_takes_one_space_and_neighbouring_masks_spell_one_character():
    tokenizer = json_tokenizer("byte-level").with_special(["mask"])
    codec, ids = TextCodec(tokenizer, ((), ())), tokenizer.encode("日").tolist()
    prompt = f"if x:\n    {'[MASK]' * len(ids)} y"
    assert len(ids) > 1
    assert codec.encode_prompt(prompt).tolist() == [
        *tokenizer.encode("if x:\n   "),
        *[tokenizer["mask"]] * len(ids),
        *tokenizer.encode(" y"),
    ]
    assert codec.fill_masks(prompt, ids, codec.decode) == ("if x:\n   日 y", ["日"])


def test_an_encoder_fills_each_mask_as_transformers_does(tmp_path):
    theirs, tokenizer = published(tmp_path, "bert")
    prompt = "The [MASK] of a class is its [MASK]."
    ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    logits = theirs(ids).logits[0, ids[0] == tokenizer.convert_tokens_to_ids("[MASK]"), 5 : len(tokenizer)]
    result = blankverse.generate(tmp_path, prompt)
    assert result.token_ids == (5 + logits.argmax(-1)).tolist() and result.passes == 1
    assert result.text.replace(" ", "") == prompt.replace("[MASK]", "{}").format(*result.fills).replace(" ", "")
    assert "--sampler" in cli("generate", tmp_path, "--prompt", "The class").stderr


def test_it_stops_at_the_end_of_the_context_and_says_so(gpt2):
    result = cli("generate", gpt2, "--prompt", "the", "--max-new-tokens", 100, "--json")
    assert "44 new" in result.stderr
    assert (json.loads(result.stdout)["finish"], len(json.loads(result.stdout)["token_ids"])) == ("context", 44)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", BOOK[:900]], "too long"),
        (["--suffix", "x"], "--suffix"),
        (["--speculative"], "--speculative"),
        (["--steps", 4], "--steps"),
        (["--top-p", 1.5], "--top-p 1.5:"),
        (["--temperature", "nan"], "--temperature nan:"),
        (["--max-new-tokens", 0], "--max-new-tokens 0:"),
        (["--stop", ""], "--stop"),
        (["--prompt", "a", "--suffix", "b", "--suffix", "c"], "2 suffixes"),
        (["--prompt", "caf\udce9"], "UTF-8"),
    ],
)
def test_a_mistake_gets_one_clear_message(flags, message, gpt2):
    result = cli("generate", gpt2, *flags)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
