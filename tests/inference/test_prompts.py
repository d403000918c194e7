"""Generation and scoring put a prompt together as training put its rows together."""

import numpy as np
import pytest

import blankverse
from blankverse import UserError
from blankverse.baselines.logprobs import LogProbScorer
from blankverse.data_pipeline.rows import NO_TOKEN
from blankverse.evaluation.scorer import Scorer
from blankverse.inference.runner import inference_config
from blankverse.inference.text import PromptFormat, TextCodec
from blankverse.objectives.device_half import tokens_of
from tests.inference.support import random_model
from tests.support import Rig, random_documents

ONLY_S = "objective.denoisers=[{mode: S, density: 0.4}]"


def training_row(objective):
    """Return a model, a batch of one document that ends in a continuation, and the words before and in that."""
    overrides = [ONLY_S] if "ul2" in objective else []
    rig, (words,) = Rig(objective, *overrides), random_documents([14])
    batch = {name: array[:1] for name, array in rig.batch([[words]]).items()}
    is_target = (batch.get("decoder_segments", batch["segments"]) > 0) & (batch["targets"] != NO_TOKEN)
    is_answer = is_target & ~np.isin(batch["targets"], list(rig.tokenizer.special.values()))
    return random_model(objective, *overrides), batch, is_answer, *np.split(words, [len(words) - is_answer.sum()])


def compute_logits(model, batch):
    sides = [tokens_of(batch, prefix) for prefix in ("", "decoder_") if f"{prefix}inputs" in batch]
    return np.asarray(model.logits(*sides))


@pytest.mark.parametrize("objective", ["ul2", "ul2 decoder", "prefix decoder"])
def test_a_continuation_is_scored_as_in_a_training_row(objective):
    model, batch, is_answer, context, answer = training_row(objective)
    logits = compute_logits(model, batch)[is_answer]
    expected = (logits[np.arange(len(answer)), answer] - np.log(np.exp(logits).sum(axis=1))).sum()
    scorer = Scorer(model.pretrained, inference_config(model.pretrained, (), ()))
    first, *others = scorer.score([(context, answer), (np.tile(context, 9), answer), (context[:0], answer)])
    assert first.log_prob == pytest.approx(expected, rel=1e-5)
    assert all(np.isfinite(score.log_prob) for score in others)


@pytest.mark.parametrize("objective", ["ul2", "ul2 decoder"])
def test_a_prompt_is_continued_as_in_a_training_row(objective, monkeypatch):
    model, batch, is_answer, context, _ = training_row(objective)
    monkeypatch.setattr(TextCodec, "encode_prompt", lambda *_: context)
    draws = blankverse.generate(model, ["words"] * 8, max_new_tokens=1, top_k=2, temperature=99)
    assert {one.token_ids[0] for one in draws} == set(np.argsort(compute_logits(model, batch)[is_answer][0])[-2:])


@pytest.mark.parametrize(
    ("overrides", "prompt", "expected"),
    [
        ([], "w", "[S2S] w <extra_id_0> </s>"),
        ([], "[NLG] w", "[NLG] w <extra_id_0> </s>"),
        ([], "w <extra_id_0> w", "[NLU] w <extra_id_0> w </s>"),
        (["objective.mode_tokens=false"], "w", "w <extra_id_0> </s>"),
        (["objective.denoisers=[{mode: X, density: 0.5, mean_span: 8}]"], "w", "[NLG] w <extra_id_0> </s>"),
    ],
)
def test_a_prompt_gets_a_mode_that_the_model_knows_unless_it_has_one(overrides, prompt, expected):
    model = random_model("ul2", *overrides)
    ids, expected = ([model.tokenizer.find(part) or 5 for part in text.split()] for text in (prompt, expected))
    assert PromptFormat(model.pretrained).frame(np.array(ids), has_sentinels="extra" in prompt).tolist() == expected


def test_a_model_that_always_had_a_prompt_gives_a_whole_text_no_likelihood():
    with pytest.raises(UserError, match="left-to-right"):
        LogProbScorer(random_model("ul2 decoder").pretrained)
