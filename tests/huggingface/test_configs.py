"""Every key of config.json is honoured, refused by name, or of no effect in transformers either."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import transformers

import blankverse
from blankverse import Tokens, UserError
from blankverse.configs.equivalence import describe_computation
from blankverse.huggingface.families import FAMILIES
from blankverse.huggingface.reader import _read_config
from tests.huggingface.support import PUBLISHED, VOCAB_SIZE, both_logits, edit_config, publish

IDS = np.random.default_rng(0).integers(5, VOCAB_SIZE, (1, 40))
FIRST_OF_TYPE = {family.model_type: family for family in FAMILIES[::-1] if hasattr(transformers, family.architecture)}
# Options that no class lists among its defaults.
UNLISTED = {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 15}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 15}


def read(config):
    return _read_config("model", json.loads(json.dumps(config)), {})[1]


def test_every_family_is_compared_with_transformers():
    # EuroBERT has tests of its own, since transformers 4 lacks it.
    assert {name.split()[0] for name in PUBLISHED} == {family.model_type for family in FAMILIES} - {"eurobert"}


@pytest.mark.parametrize("model_type", FIRST_OF_TYPE)
def test_a_config_means_the_same_with_its_defaults_spelled_out_or_left_out(model_type):
    family, needed = FIRST_OF_TYPE[model_type], {"mlp_bias": True} if model_type == "eurobert" else {}
    explicit = transformers.AutoConfig.for_model(model_type, **needed).to_dict()
    required = ["model_type", "vocab_size", *(key.name for key in family.keys.values() if key.default is ...)]
    full, bare = read(explicit), read({key: explicit[key] for key in required} | needed)
    assert describe_computation(full) == describe_computation(bare)
    for key in ("max_positions", "dropout", "attention_dropout"):
        assert getattr(full, key) == getattr(bare, key)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("bert", "qwen3") else pytest.mark.wide) for name in PUBLISHED]
)
def test_no_key_that_changes_the_logits_is_ignored(name, tmp_path):
    model = publish(tmp_path, name)
    config = UNLISTED | model.config.to_dict()
    if "t5" not in name:
        config["is_causal"] = FIRST_OF_TYPE[model.config.model_type].task == "causal-lm"
    inputs = dict.fromkeys(["input_ids", *(["decoder_input_ids"] if "t5" in name else [])], torch.tensor(IDS))
    eager = {"experts_implementation": "eager"} if "num_experts_per_tok" in config else {}

    def logits(config):
        rebuilt = type(model)(model.config_class.from_dict(copy.deepcopy(config) | eager)).eval()
        rebuilt.load_state_dict(model.state_dict())
        with torch.no_grad():
            output = rebuilt(**inputs)
        return output.logits if hasattr(output, "aux_loss") else output[0]  # A router's loss would come first.

    expected, unchanged, checked, ignored = logits(config), read(config), 0, []
    for key, value in config.items():
        if isinstance(value, bool | int | float):
            changed = config | {key: not value if isinstance(value, bool) else 2 * abs(value) + 1}
            try:
                if read(changed) != unchanged:
                    continue
                actual = logits(changed)
            except Exception:  # Refused, by blankverse or by transformers.
                continue
            checked += 1
            if not torch.allclose(actual, expected, atol=1e-5):
                ignored.append(key)
    assert checked > 3 and not ignored


@pytest.mark.parametrize(
    "options",
    [
        {"attention_factor": 1 + 0.1 * math.log(3)},
        {"attention_factor": None, "mscale": None, "mscale_all_dim": None, "truncate": True},
        {"mscale": 0.7, "mscale_all_dim": 0, "beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1.0},
        pytest.param({"mscale_all_dim": 0.7}, marks=pytest.mark.wide),
        {"rope_type": "linear", "attention_factor": 2.0, "truncate": False},
    ],
)
def test_rope_options_that_change_nothing_are_accepted(options, tmp_path):
    publish(tmp_path, "qwen3")
    edit_config(tmp_path, rope_scaling=YARN | options, rope_parameters=None, rope_theta=5e5)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_allclose(*both_logits(blankverse.load(tmp_path), theirs, IDS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor=1.0"),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale_all_dim=1"),
        ("qwen3", {"rope_scaling": YARN | {"truncate": False}}, "truncate=false"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 7, "rope_parameters": {"rope_theta": 9}}, "rope_parameters"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ("xlnet", {"clamp_len": 5}, "clamp_len=5"),
        ("t5", {"decoder_start_token_id": 5, "pad_token_id": 5}, "decoder_start_token_id=5"),
    ],
)
def test_an_option_that_the_block_lacks_is_refused_by_name(name, changes, named, tmp_path):
    publish(tmp_path, name)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=named):
        blankverse.load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("modernbert", {"rope_scaling": {"rope_type": "default"}}),
        ("xlnet", {"clamp_len": 0}),
        ("llama", {"rope_scaling": {}}),
    ],
)
def test_another_spelling_of_a_default_is_accepted(model_type, changes):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    assert read(config | changes) == read(config)


def test_roberta_skips_the_configs_padding_id_wherever_it_stands_in_packed_rows(tmp_path):
    theirs, rng = publish(tmp_path, "roberta"), np.random.default_rng(0)
    texts = [np.where(rng.random(size) < 0.3, theirs.config.pad_token_id, IDS[0, :size]) for size in (9, 1, 14, 6)]
    segments = np.repeat(np.arange(1, 5), list(map(len, texts)))
    packed = Tokens(*(np.concatenate(row)[None] for row in (texts, [segments], [np.arange(len(t)) for t in texts])))
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor(text[None])).logits[0] for text in texts])
    np.testing.assert_allclose(blankverse.load(tmp_path).logits(packed)[0], expected, rtol=0, atol=1e-4)
