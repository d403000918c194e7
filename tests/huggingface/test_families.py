"""transformers is the oracle: random weights, norms and biases, and no shape at its default."""

import jax
import numpy as np
import pytest
import torch
import transformers

from blankverse.data_pipeline.tokenizers.tokenizer import DECODER_START
from blankverse.errors import UserError
from blankverse.huggingface.families import select_family
from blankverse.huggingface.tokenizer import apply_qwen2_rules
from blankverse.huggingface.weight_mapping import expand_maps, import_weights
from blankverse.huggingface.writer import write_model
from blankverse.models.context import Context
from blankverse.models.logits import Logits
from blankverse.models.weights import Weights, top_module, unpadded_shapes
from blankverse.objectives.device_half import tokens_of
from tests.huggingface.support import json_tokenizer
from tests.support import Rig, assert_trees_close, random_documents, random_params, tiny_config, word_tokenizer

ODD = "width=36 heads=6 ffn_width=50 layers=3 norm_epsilon=0.01 max_positions=41"
T5 = "head_width=10 decoder_layers=2 relative_buckets=10 relative_max_distance=17"
LLAMA3 = "rope_scaling=llama3 rope_factor=7 rope_original_positions=200 rope_turns=[1.5,5]"
YARN = "rope_scaling=yarn rope_factor=3 rope_original_positions=100 rope_turns=[2,9]"
GQA = "kv_heads=2 head_width=10"
EXPERTS = "experts=5 experts_per_token=3 expert_width=14"
CAPS = "attention_soft_cap=1.5 logit_soft_cap=2 attention_scale_width=7"
ENCODER_WINDOW = f"encoder_window={3 if transformers.__version__ >= '5' else 999}"  # Version 4 counts it differently.
MODELS = {
    "gemma2": ("causal", f"preset=gemma2 {GQA} {CAPS} window=6", "Gemma2ForCausalLM"),
    "olmo3": ("causal", f"preset=olmo3 {GQA} window=6 window_pattern=LLG rope_theta=90 {YARN}", "Olmo3ForCausalLM"),
    "t5gemma": (
        "span",
        f"preset=t5gemma {GQA} {CAPS} decoder_layers=2 window=2 {ENCODER_WINDOW}",
        "T5GemmaForConditionalGeneration",
    ),
    "qwen3_moe": ("causal", f"preset=qwen3-moe {GQA} {EXPERTS} dense_layers=1 window=5", "Qwen3MoeForCausalLM"),
    "bert": ("mlm", "preset=bert segment_types=3", "BertForMaskedLM"),
    "electra generator": ("mlm", "preset=electra embedding_width=20 tied_head=false", "ElectraForMaskedLM"),
    "electra": ("rtd", "preset=electra embedding_width=20", "ElectraForPreTraining"),
    "bert with pairs": ("nsp", "preset=bert", "BertForPreTraining"),
    "albert with pairs": ("sop", "preset=albert embedding_width=20", "AlbertForPreTraining"),
    "xlnet": ("plm", "preset=xlnet", "XLNetLMHeadModel"),
    "gpt2": ("causal", "preset=gpt2", "GPT2LMHeadModel"),
    "llama": ("causal", f"preset=llama kv_heads=2 head_width=10 rope_theta=500000 {LLAMA3}", "LlamaForCausalLM"),
    "roberta": ("mlm", "preset=roberta activation=relu", "RobertaForMaskedLM"),
    "albert": ("mlm", "preset=albert embedding_width=20", "AlbertForMaskedLM"),
    "modernbert": ("mlm", "preset=modernbert window=5 global_every=2", "ModernBertForMaskedLM"),
    "qwen2 as llama": ("causal", "preset=qwen2 kv_heads=2", "LlamaForCausalLM"),
    "qwen3": ("causal", f"preset=qwen3 kv_heads=2 head_width=10 window=6 global_first=1 {YARN}", "Qwen3ForCausalLM"),
    "t5": ("span", f"preset=t5 {T5}", "T5ForConditionalGeneration"),
    "t5 1.1": ("span", f"preset=t5-1.1 {T5}", "T5ForConditionalGeneration"),
}
MORE_MODELS = {
    "xlm-roberta": ("mlm", "preset=xlm-roberta", "XLMRobertaForMaskedLM"),
    "distilbert": ("mlm", "preset=distilbert norm_epsilon=1e-12", "DistilBertForMaskedLM"),
    "mistral": ("causal", f"preset=mistral {GQA} window=5", "MistralForCausalLM"),
    "llama with a window": ("causal", "preset=llama window=5", "MistralForCausalLM"),
    "qwen3 in any order": ("causal", "preset=qwen3 window=5 window_pattern=LGG", "Qwen3ForCausalLM"),
    "smollm3": ("causal", f"preset=smollm3 {GQA} rope_pattern=RN window=5 window_pattern=LLG", "SmolLM3ForCausalLM"),
    "gemma2 plain": (
        "causal",
        "preset=gemma2 window=null attention_soft_cap=null tied_head=false",
        "Gemma2ForCausalLM",
    ),
    "gemma3": ("causal", f"preset=gemma3 {GQA} window=6 window_pattern=LG {LLAMA3}", "Gemma3ForCausalLM"),
    "llama with experts": ("causal", f"preset=llama {GQA} experts=3", "MixtralForCausalLM"),
    "mixtral top-1": ("causal", "preset=mixtral experts_per_token=1 window=5", "MixtralForCausalLM"),
    "olmoe": ("causal", f"preset=olmoe kv_heads=2 {EXPERTS}", "OlmoeForCausalLM"),
    "olmo2": ("causal", f"preset=olmo2 {GQA}", "Olmo2ForCausalLM"),
    "starcoder2": ("causal", f"preset=starcoder2 {GQA} window=5", "Starcoder2ForCausalLM"),
    "mt5": ("span", f"preset=mt5 {T5}", "MT5ForConditionalGeneration"),
    "t5gemma shared": ("span", "preset=t5gemma separate_embeddings=false", "T5GemmaForConditionalGeneration"),
    "bert relu": ("mlm", "preset=bert activation=relu segment_types=1", "BertForMaskedLM"),
    "xlnet untied": ("plm", "preset=xlnet activation=relu tied_head=false", "XLNetLMHeadModel"),
    "bert tanh": ("mlm", "preset=bert activation=gelu_tanh", "BertForMaskedLM"),
    "bert untied": ("mlm", "preset=bert tied_head=false", "BertForMaskedLM"),
    "bert factored": ("mlm", "preset=bert embedding_width=20", "ElectraForMaskedLM"),
    "roberta untied": ("mlm", "preset=roberta tied_head=false position_offset=3", "RobertaForMaskedLM"),
    "albert wide": ("mlm", "preset=albert embedding_width=36 tied_head=false", "AlbertForMaskedLM"),
    "modernbert biased": ("mlm", "preset=modernbert window=null bias=true tied_head=false", "ModernBertForMaskedLM"),
    "llama linear": ("causal", "preset=llama rope_scaling=linear rope_factor=3 attention_bias=all", "LlamaForCausalLM"),
    "t5 tied and unscaled": ("span", "preset=t5 scale_output=false", "T5ForConditionalGeneration"),
    "electra generator tied": ("mlm", "preset=electra", "ElectraForMaskedLM"),
    "electra silu": ("rtd", "preset=bert activation=silu", "ElectraForPreTraining"),
    "gpt2 untied": ("causal", "preset=gpt2 tied_head=false activation=gelu scale_attention=false", "GPT2LMHeadModel"),
    "llama tied": ("causal", "preset=llama tied_head=true bias=true kv_heads=1 activation=relu", "LlamaForCausalLM"),
    "t5 tanh": ("span", "preset=t5 activation=gelu_tanh", "T5ForConditionalGeneration"),
    "t5 exact gelu": ("span", "preset=t5 activation=gelu", "T5ForConditionalGeneration"),
    "t5 swiglu": ("span", "preset=t5-1.1 activation=silu", "T5ForConditionalGeneration"),
}


class Exported:
    """One random model, as ours and as transformers loads it, with a batch of a full row and a padded one."""

    def __init__(self, folder, objective, settings):
        overrides = [f"model.{one}" for one in f"{ODD} {settings}".split()]
        if objective in ("nsp", "sop"):
            overrides.append("objective.short_share=0")
        self.rig = Rig(objective, "train.batch_size=2", *overrides)
        if "t5gemma" in settings:  # Its decoder begins with BOS, and PyTorch gives the padding token no gradient.
            self.rig.tokenizer = self.rig.tokenizer.with_special(["bos"]).with_settings({DECODER_START: "bos"})
            self.rig.host = self.rig.objective.host_half(self.rig.tokenizer)
        self.model, self.folder = self.rig.config.sized_model(), folder
        self.params = random_params(self.rig.steps.abstract_model)
        shapes = unpadded_shapes(self.rig.steps.abstract_model.param_specs, len(self.rig.tokenizer))
        self.shapes = {name: shape for name, shape in shapes.items() if not name.startswith("generator")}
        weights = Weights(self.shapes, lambda name, at: self.params[name][slice(shapes[name][0]) if at is None else at])
        self.family = select_family(
            self.model, self.rig.steps.model.task, self.rig.tokenizer, set(map(top_module, shapes))
        )
        write_model(folder, self.family, self.model, weights, self.rig.tokenizer)
        self.theirs, self.report = getattr(transformers, self.family.auto_class).from_pretrained(
            folder,
            output_loading_info=True,
            **({"attn_implementation": "eager"} if self.model.attention_soft_cap else {}),
        )
        self.batch = self.rig.batch([random_documents([length]) for length in (self.rig.host.row_shape.width, 17)])
        self.prefixes = [name.removesuffix("segments") for name in self.batch if name.endswith("segments")]
        self.real = self.batch[f"{self.prefixes[-1]}segments"] > 0

    def our_logits(self):
        inputs, abstract_model = (
            [tokens_of(self.batch, prefix)._replace(ranks=None) for prefix in self.prefixes],
            self.rig.steps.abstract_model,
        )
        return np.asarray(
            jax.jit(lambda params: abstract_model.bind(params).logits(*inputs, context=Context()))(self.params)
        )

    def their_output(self, **extra):
        names = {"input_ids": "inputs", "attention_mask": "segments"}
        arrays = {prefix + key: self.batch[prefix + field] for prefix in self.prefixes for key, field in names.items()}
        arrays |= {"token_type_ids": self.batch["types"]} if "types" in self.batch else {}
        as_tensor = {"f": torch.FloatTensor, "i": torch.LongTensor}
        return self.theirs(**{name: as_tensor[one.dtype.kind](one.tolist()) for name, one in (arrays | extra).items()})


@pytest.fixture(scope="module", params=[*MODELS, *(pytest.param(name, marks=pytest.mark.wide) for name in MORE_MODELS)])
def exported(request, tmp_path_factory):
    objective, settings, architecture = (MODELS | MORE_MODELS)[request.param]
    exported = Exported(tmp_path_factory.mktemp("export"), objective, settings)
    assert type(exported.theirs).__name__ == architecture
    return exported


def test_it_loads_with_no_missing_or_unexpected_keys(exported):
    assert not any(exported.report.values())


def test_logits_match(exported):
    expected = exported.their_output()[0].detach().numpy()
    np.testing.assert_allclose(exported.our_logits()[exported.real], expected[exported.real], rtol=0, atol=1e-4)


def test_vocabulary_padding_does_not_leak(exported):
    assert len(exported.params["backbone.embeddings.tokens"]) > len(exported.rig.tokenizer)
    assert exported.theirs.get_input_embeddings().weight.shape[0] == len(exported.rig.tokenizer)


def their_loss(exported, name):
    batch, real = exported.batch, exported.real
    if "ranks" in batch:
        ranks = batch["ranks"]
        return exported.their_output(
            labels=np.where(batch["scored"], batch["targets"], -100),
            target_mapping=np.eye(real.shape[1])[batch["selected"]] * batch["scored"][..., None],
            perm_mask=((ranks[:, :, None] <= ranks[:, None]) & (ranks[:, None] > 0)).astype(float),
        ).loss
    if "selected" in batch:
        labels = np.full(real.shape, -100)
        rows, slots = np.nonzero(batch["scored"])
        labels[rows, batch["selected"][rows, slots]] = batch["targets"][rows, slots]
    else:
        labels = np.where(real, batch["targets"], -100)
    second_labels = {
        # transformers shifts a causal model's labels, unless they have this name.
        **{name: {"shift_labels": labels} for name in ("llama", "gemma2", "olmo3")},
        "bert with pairs": {"next_sentence_label": batch.get("pair_labels", labels)[:, 0]},
        "albert with pairs": {"sentence_order_label": batch.get("pair_labels", labels)[:, 0]},
    }
    return exported.their_output(labels=labels, **second_labels.get(name, {})).loss


def their_gradient(exported, loss):
    loss.backward()
    named = exported.theirs.named_parameters(remove_duplicate=False)
    theirs = {key: value.grad.numpy() for key, value in named if value.grad is not None}
    tensors = expand_maps(exported.family.map_weights(exported.model), exported.shapes)
    weights = import_weights(tensors, exported.shapes, lambda tensor: theirs[tensor.name])
    specs = exported.rig.steps.abstract_model.param_specs
    return {key: weights.whole(key, specs[key], len(exported.rig.tokenizer)) for key in exported.shapes}


@pytest.mark.parametrize(
    "name",
    [
        "bert with pairs",
        "albert with pairs",
        "xlnet",
        "llama",
        "t5",
        "modernbert",
        "gemma2",
        *(pytest.param(name, marks=pytest.mark.wide) for name in ("olmo3", "t5gemma")),
    ],
)
def test_the_loss_and_every_gradient_match(name, tmp_path):
    exported = Exported(tmp_path, *MODELS[name][:2])
    if "pairs" in name:
        assert exported.batch["pair_scored"].sum(axis=1).tolist() == [1, 1]
        exported.batch["pair_labels"][:, 0] = 0, 1
    loss = their_loss(exported, name)
    expected = their_gradient(exported, loss)
    if name == "modernbert":
        expected["backbone.encoder.layers.attention_norm.scale"][0] = 0  # Its first block has no such norm.

    gradient, metrics = exported.rig.gradient(exported.params, exported.batch)

    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_trees_close(gradient, expected, 1e-4)


def test_the_discriminators_loss_and_every_gradient_match(tmp_path, monkeypatch):
    exported = Exported(tmp_path, *MODELS["electra"][:2])
    batch, abstract_model = exported.batch, exported.rig.steps.abstract_model
    samples = (batch["targets"] + np.arange(batch["targets"].shape[1]) % 2) % 90  # Every other one is right.
    monkeypatch.setattr(Logits, "sample", lambda *_: samples)
    corrupted, labels = batch["inputs"].copy(), np.zeros_like(batch["inputs"])
    rows, slots = np.nonzero(batch["scored"])
    corrupted[rows, batch["selected"][rows, slots]] = samples[rows, slots]
    labels[rows, batch["selected"][rows, slots]] = slots % 2
    theirs = exported.their_output(input_ids=corrupted, labels=labels)

    def term(params):
        losses = abstract_model.bind(params).losses(batch, Context(row_keys=batch["row_keys"]))
        return losses.terms["discriminator"] / exported.real.sum(), losses.metrics

    (loss, metrics), gradient = jax.jit(jax.value_and_grad(term, has_aux=True))(exported.params)
    assert loss == pytest.approx(theirs.loss.item(), abs=1e-5)
    assert_trees_close({key: gradient[key] for key in exported.shapes}, their_gradient(exported, theirs.loss), 1e-4)
    flagged, replaced = theirs.logits.detach().numpy()[exported.real] > 0, labels[exported.real] > 0
    assert flagged.any()
    assert tuple(metrics["discriminator_precision"]) == ((flagged & replaced).sum(), flagged.sum())
    assert tuple(metrics["discriminator_recall"]) == ((flagged & replaced).sum(), replaced.sum())


@pytest.mark.parametrize(
    ("objective", "task", "setting", "needs"),
    [
        ("causal", "causal-lm", "window=8", "GPT2LMHeadModel.*model.window=null"),
        ("causal", "causal-lm", "kv_heads=2", "model.kv_heads=4"),
        ("mlm", "masked-lm", "positions=rotary", "BertForMaskedLM.*model.positions=learned"),
        ("mlm", "masked-lm", "head_width=16", "model.head_width=8"),
        ("span", "seq2seq-lm", "tied_head=false", "model.scale_output=false"),
        ("span", "seq2seq-lm", "preset=t5-1.1 activation=gelu", "model.activation=gelu_tanh"),
        ("mlm", "masked-lm", "head_dense=false", "model.head_dense=true"),
        ("mlm", "masked-lm", "segment_types=0 norm_epsilon=0.1", "model.segment_types=2"),
        ("mlm", "masked-lm", "preset=modernbert first_norm=true", "ModernBertForMaskedLM.*model.first_norm=false"),
        ("mlm", "masked-lm", "preset=modernbert rope_scaling=linear rope_factor=2", "model.rope_scaling=none"),
        ("causal", "causal-lm", "preset=llama norm_position=post", "LlamaForCausalLM.*model.norm_position=pre"),
        ("causal", "causal-lm", "preset=llama shared_layers=true", "model.shared_layers=false"),
        ("causal", "causal-lm", "preset=qwen2 window=4", "data.tokenizer.*Qwen2"),
        ("causal", "causal-lm", "preset=mistral norm=layer", "Mistral.*model.norm=rms"),
        ("causal", "causal-lm", "preset=olmo3 window_rope_theta=9", "Olmo3.*model.window_rope_theta"),
    ],
)
def test_a_model_that_no_class_computes_is_refused_by_setting(objective, task, setting, needs):
    with pytest.raises(UserError, match=needs):
        select_family(
            tiny_config(objective, *(f"model.{one}" for one in setting.split())).sized_model(), task, word_tokenizer()
        )


@pytest.mark.parametrize("layers", range(1, 8))
def test_modernbert_exports_at_any_depth(layers):
    model = tiny_config("mlm", "model.preset=modernbert", f"model.layers={layers}").sized_model()
    assert select_family(model, "masked-lm", word_tokenizer()).model_type == "modernbert"


def test_qwen2_is_chosen_only_with_a_tokenizer_that_transformers_would_leave_alone():
    model, plain = tiny_config("causal", "model.preset=qwen2").sized_model(), json_tokenizer("byte-level")
    assert select_family(model, "causal-lm", plain).model_type == "llama"
    assert select_family(model, "causal-lm", apply_qwen2_rules(plain)).model_type == "qwen2"


def test_a_parameter_that_the_table_leaves_out_is_an_error():
    rig = Rig("causal")
    shapes = unpadded_shapes(rig.steps.abstract_model.param_specs, 99) | {"head.extra": (3,)}
    with pytest.raises(ValueError, match=r"head\.extra"):
        expand_maps(
            select_family(rig.config.sized_model(), "causal-lm", rig.tokenizer).map_weights(rig.config.model), shapes
        )
