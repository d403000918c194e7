"""LLaDA's architecture as transformers 5's EuroBERT, which transformers 4 lacks."""

import json

import numpy as np
import pytest

import blankverse
from blankverse import Tokens, UserError
from tests.huggingface.support import edit_config
from tests.huggingface.test_families import Exported
from tests.huggingface.test_tasks import export_verified, with_head
from tests.support import cli, short_run


@pytest.mark.parametrize("settings", ["kv_heads=2 rope_theta=500000", "tied_head=true bias=true attention_bias=qkv"])
def test_every_weight_is_loaded_and_the_logits_match(settings, tmp_path):
    exported = Exported(tmp_path, "mlm", f"preset=eurobert {settings}")
    assert type(exported.theirs).__name__ == "EuroBertForMaskedLM" and not any(exported.report.values())
    assert exported.theirs.config.mask_token_id == exported.rig.tokenizer["mask"]
    expected = exported.their_output()[0].detach().numpy()
    np.testing.assert_allclose(exported.our_logits()[exported.real], expected[exported.real], rtol=0, atol=1e-4)


def test_a_small_llada_exports_with_or_without_a_tasks_head_and_is_read_back(corpus, tmp_path):
    small = [f"model.{one}" for one in ("width=16", "layers=2", "heads=2", "ffn_width=24")]
    settings = [*short_run(corpus, tmp_path / "run"), *small, "data.seq_len=16", "train.batch_size=2", "train.steps=1"]
    run = blankverse.train(blankverse.load_config("llada-8b", settings)).run_dir
    result = cli("export", run, "--out", tmp_path / "out", "--verify", "--json")
    assert json.loads(result.stdout)["architecture"] == "EuroBertForMaskedLM"
    tokens = Tokens(np.arange(300, 309)[None], np.ones((1, 9), int), np.arange(9)[None])
    np.testing.assert_allclose(*(blankverse.load(one).logits(tokens) for one in (run, tmp_path / "out")), atol=1e-5)

    for task, name in (("classify", "Sequence"), ("tag", "Token")):
        result = export_verified(with_head(run, task), tmp_path / task)
        assert result.architecture == f"EuroBertFor{name}Classification" and result.logit_difference < 1e-4
        assert blankverse.load(tmp_path / task).config.objective.name == task

    edit_config(tmp_path / "out", mlp_bias=False)
    with pytest.raises(UserError, match="mlp_bias=false"):
        blankverse.load(tmp_path / "out")
