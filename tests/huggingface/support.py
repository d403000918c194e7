"""Models and tokenizers as others publish them, made with Hugging Face's own libraries."""

import functools
import json
import random
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

from blankverse import Tokens
from blankverse.data_pipeline.tokenizers.loader import read_tokenizer
from tests.support import short_run

BOOK = "\n\n".join(topics.values())[:150_000]
PARTS = [
    *(" ", "  ", "\t", "\n", "\r\n", "the", " object", "Class", "don't", "3.14", "____", "==", "\\", "\x00", "\x7f"),
    *("é", "ß", "日本語", "हिन्दी", "🙂", "👍🏽", "\u00a0", "ﬁ", "▁", "<0x41>", "[MASK]", "<s>", "</s>", "<extra_id_0>"),
]
VOCAB_SIZE = 701
"""The models' vocabulary: larger than their tokenizers', and a prime."""


def edge_case_strings(count=200):
    rng = random.Random(0)
    return ["", *("".join(rng.choices(PARTS, k=rng.randint(1, 8))) for _ in range(count))]


@functools.cache
def trained_pipeline(kind):
    lines, options = BOOK.splitlines(), {"vocab_size": 700, "show_progress": False}
    if kind == "WordPiece":
        built = tokenizers.BertWordPieceTokenizer()
        built.train_from_iterator(lines, **options)
        built.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    elif kind == "byte-level":
        built = tokenizers.ByteLevelBPETokenizer()
        built.train_from_iterator(lines, special_tokens=["<|endoftext|>"], **options)
    else:
        built = tokenizers.SentencePieceUnigramTokenizer()
        steps = tokenizers.pre_tokenizers
        built.pre_tokenizer = steps.Sequence([steps.WhitespaceSplit(), steps.Metaspace()])  # As T5's.
        special = ["<pad>", "</s>", "<unk>", *(f"<extra_id_{index}>" for index in range(100))]
        built.train_from_iterator(lines, special_tokens=special, unk_token="<unk>", **options)
        built.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    return built.to_str()


def json_tokenizer(kind):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer.json").write_text(trained_pipeline(kind), "utf-8")
        return read_tokenizer(folder)


def _encoder(**settings):
    shape = {"hidden_size": 36, "num_attention_heads": 6, "intermediate_size": 50, "num_hidden_layers": 3}
    return shape | {"max_position_embeddings": 45, "layer_norm_eps": 0.01} | settings


def _llama(**settings):
    return _encoder(num_key_value_heads=2, head_dim=10, rms_norm_eps=0.01, rope_theta=500_000.0) | settings


def _t5(**settings):
    shape = {"d_model": 36, "num_heads": 6, "d_kv": 10, "d_ff": 50, "num_layers": 3, "num_decoder_layers": 2}
    buckets = {"relative_attention_num_buckets": 10, "relative_attention_max_distance": 17, "n_positions": 45}
    return shape | buckets | {"layer_norm_epsilon": 0.01, "decoder_start_token_id": 0} | settings


_GPT2 = {"n_embd": 36, "n_head": 6, "n_inner": 50, "n_layer": 3, "n_positions": 45, "layer_norm_epsilon": 0.01}
_NO_IDS = dict.fromkeys(f"{role}_token_id" for role in ("bos", "eos", "cls", "sep")) | {"pad_token_id": 0}
_MODERN = _encoder(local_attention=10, global_attn_every_n_layers=2, norm_eps=0.01, local_rope_theta=70.0, **_NO_IDS)
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 7.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 5.0,
    "original_max_position_embeddings": 40,
}
_LINEAR = {"rope_type": "linear", "factor": 2.0}
_YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 15}
_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA = _llama(query_pre_attn_scalar=7, final_logit_softcapping=2.0, **_WINDOWS)
_GEMMA2 = _GEMMA | {"attn_logit_softcapping": 1.5}
# transformers 4 gives T5Gemma's encoder a window that is one shorter, so there it is longer than any row.
_ENCODER_WINDOW = 5 if transformers.__version__ >= "5" else 999
_T5GEMMA_STACK = _GEMMA2 | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0}
_T5GEMMA_DECODER = _T5GEMMA_STACK | {"num_hidden_layers": 2, "layer_types": _WINDOWS["layer_types"][:2]}
_TOP_3 = {"num_experts_per_tok": 3, "experts_implementation": "eager"}
_EXPERTS = _TOP_3 | {"num_experts": 5}
_DISTILBERT = {"dim": 36, "n_heads": 6, "hidden_dim": 50, "n_layers": 3, "max_position_embeddings": 45}
# Each name starts with its model type. An entry is imported, compared with transformers, and exported again.
PUBLISHED = {
    "bert": ("BertForMaskedLM", _encoder(type_vocab_size=3, hidden_act="gelu_new")),
    "roberta": ("RobertaForMaskedLM", _encoder(type_vocab_size=1, pad_token_id=3, hidden_act="relu")),
    "albert": ("AlbertForMaskedLM", _encoder(embedding_size=20)),
    "electra": ("ElectraForPreTraining", _encoder(embedding_size=20)),
    "electra generator": ("ElectraForMaskedLM", _encoder(embedding_size=20, hidden_act="relu")),
    "modernbert": ("ModernBertForMaskedLM", _MODERN),
    "bert with pairs": ("BertForPreTraining", _encoder()),
    "xlnet": ("XLNetLMHeadModel", {"d_model": 36, "n_head": 6, "d_inner": 50, "n_layer": 3, "layer_norm_eps": 0.01}),
    "gpt2": ("GPT2LMHeadModel", _GPT2 | {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"}),
    "llama": ("LlamaForCausalLM", _llama(rope_scaling=_LLAMA3)),
    "qwen2": ("Qwen2ForCausalLM", _llama(use_sliding_window=True, sliding_window=7, max_window_layers=1)),
    "qwen3": ("Qwen3ForCausalLM", _llama(rope_scaling=_YARN, tie_word_embeddings=True)),
    "t5": ("T5ForConditionalGeneration", _t5()),
    "t5 1.1": ("T5ForConditionalGeneration", _t5(feed_forward_proj="gated-gelu", tie_word_embeddings=False)),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _encoder(type_vocab_size=1, pad_token_id=0)),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT | {"activation": "relu"}),
    "mistral": ("MistralForCausalLM", _llama(sliding_window=7)),
    "smollm3": ("SmolLM3ForCausalLM", _llama(no_rope_layer_interval=2, **_NO_IDS)),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA2 | {"attn_implementation": "eager"}),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA | {"rope_scaling": _LINEAR, "rope_local_base_freq": 70.0}),
    "olmo2": ("Olmo2ForCausalLM", _llama(**_NO_IDS)),
    "olmo3": ("Olmo3ForCausalLM", _llama(rope_scaling=_YARN, **_WINDOWS, **_NO_IDS)),
    "mixtral": ("MixtralForCausalLM", _llama(**_TOP_3, num_local_experts=5, sliding_window=7)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _llama(**_EXPERTS, moe_intermediate_size=14, mlp_only_layers=[0])),
    "olmoe": ("OlmoeForCausalLM", _encoder(**_EXPERTS, **_NO_IDS, num_key_value_heads=2, rms_norm_eps=0.01)),
    "starcoder2": ("Starcoder2ForCausalLM", _llama(norm_epsilon=0.01, sliding_window=7, **_NO_IDS)),
    "mt5": ("MT5ForConditionalGeneration", _t5(tie_word_embeddings=False)),
    "t5gemma": (
        "T5GemmaForConditionalGeneration",
        {
            "encoder": _T5GEMMA_STACK | {"sliding_window": _ENCODER_WINDOW},
            "decoder": _T5GEMMA_DECODER,
            "attn_implementation": "eager",
        },
    ),
}
MORE_PUBLISHED = {
    "bert untied": ("BertForMaskedLM", _encoder(tie_word_embeddings=False)),
    "albert with pairs": ("AlbertForPreTraining", _encoder(embedding_size=20)),
    "roberta pad 0": ("RobertaForMaskedLM", _encoder(pad_token_id=0)),
    "roberta pad 1": ("RobertaForMaskedLM", _encoder(pad_token_id=1)),
    "albert unfactored": ("AlbertForMaskedLM", _encoder(embedding_size=36)),
    "electra unfactored": ("ElectraForPreTraining", _encoder(embedding_size=36)),
    "modernbert biased": (
        "ModernBertForMaskedLM",
        _MODERN | dict.fromkeys(("norm_bias", "mlp_bias", "classifier_bias"), True) | {"classifier_activation": "silu"},
    ),
    "llama biased": (
        "LlamaForCausalLM",
        _llama(attention_bias=True, rope_scaling={"rope_type": "linear", "factor": 2.0}),
    ),
    "qwen2 window off": ("Qwen2ForCausalLM", _llama(sliding_window=7, max_window_layers=1)),
    "mistral unwindowed": ("MistralForCausalLM", _llama(sliding_window=None)),
    "smollm3 windowed": (
        "SmolLM3ForCausalLM",
        _llama(no_rope_layers=[0, 1, 1], use_sliding_window=True, sliding_window=7, **_NO_IDS),
    ),
    "qwen3 biased": ("Qwen3ForCausalLM", _llama(attention_bias=True)),
}


def publish(folder, name, architecture=None, **saving):
    """Save a model whose every weight is random, norms and biases too, and return it."""
    own_architecture, settings = (PUBLISHED | MORE_PUBLISHED)[name]
    model_class = getattr(transformers, architecture or own_architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=VOCAB_SIZE, **json.loads(json.dumps(settings)))).eval()
    with torch.no_grad():
        for key, value in model.named_parameters():
            is_scale = value.ndim == 1 and key.endswith("weight")
            value.normal_(float(is_scale), 0.3 if value.ndim == 1 or "embed" in key else 36**-0.5)
    model.save_pretrained(folder, **saving)
    if "t5" in name:
        kind = "unigram"
    elif "LM" in own_architecture and "Masked" not in own_architecture:
        kind = "byte-level"
    else:
        kind = "WordPiece"
    (Path(folder) / "tokenizer.json").write_text(trained_pipeline(kind), "utf-8")
    return model


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_tensors(folder):
    return {
        name: one
        for path in Path(folder).glob("*.safetensors")
        for name, one in safetensors.torch.load_file(path).items()
    }


def edit_tensors(folder, change):
    safetensors.torch.save_file(change(stored_tensors(folder)), Path(folder) / "model.safetensors", {"format": "pt"})


def both_logits(ours, theirs, rows):
    """Return both models' logits at the real positions of rows of ids, which are padded to the longest."""
    length = max(map(len, rows))
    real = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    ids = np.full(real.shape, theirs.config.pad_token_id or 0, np.int32)
    ids[real] = np.concatenate(rows)
    prefixes = ["", "decoder_"] if theirs.config.is_encoder_decoder else [""]
    arrays = {"input_ids": torch.tensor(ids).long(), "attention_mask": torch.tensor(real).long()}
    with torch.no_grad():
        expected = theirs(**{prefix + name: array for prefix in prefixes for name, array in arrays.items()})[0]
    tokens = Tokens(ids, real.astype(np.int32), np.arange(length) * real)
    return np.asarray(ours.logits(*[tokens] * len(prefixes)))[real], expected.numpy()[real]


def short_run_from(source, corpus, folder):
    """Return the settings of a short run that starts from a model, which brings its own vocabulary."""
    return [*short_run(corpus, folder, trains_tokenizer=False), f"model.init_from={source}"]
