"""The paper-scale recipes against the values in their papers and their authors' released configs."""

import pytest
import yaml

import blankverse
from blankverse.baselines.settings import Baseline, is_baseline
from blankverse.configs.validation import flatten
from blankverse.huggingface.families import select_family
from blankverse.objectives.registry import Objective
from tests.support import word_tokenizer

PUBLISHED = yaml.safe_load("""
# Guo et al. (2024), table 2 and section 3, and the released model's config.json
fim-7b:
  objective: {fim_rate: 0.5, spm_share: 0}
  model: {width: 4096, layers: 32, heads: 32, ffn_width: 11008, gated: true, norm: rms, norm_epsilon: 1.0e-6,
          rope_theta: 100000, tied_head: false}
  data: {vocab_size: 32256}
  train: {batch_size: 2304}
  optimizer: {learning_rate: 4.2e-4, warmup: 2000, final_ratio: 0.1, beta1: 0.9, beta2: 0.95}
# Gloeckle et al. (2024), tables S13 and S14. Three of the 32 blocks are extra heads, and a batch is 7 * 2**20 tokens
mtp-7b:
  objective: {depth: 3}
  model: {width: 4096, layers: 29, heads: 32, tied_head: false}
  data: {seq_len: 4096}
  train: {steps: 136240, batch_size: 1792}
  optimizer: {learning_rate: 3.0e-4, warmup: 2000, schedule: cosine, final_ratio: 0.03, beta2: 0.95, weight_decay: 0.1,
              clip_norm: 1}
# kuleshov-group/mdlm: configs/config.yaml and configs/model/small.yaml
mdlm-small:
  model: {width: 768, layers: 12, heads: 12, dropout: 0.1, tied_head: false}
  data: {seq_len: 1024}
  train: {steps: 1000000, batch_size: 512}
  optimizer: {learning_rate: 3.0e-4, final_ratio: 1, beta2: 0.999, epsilon: 1.0e-8, weight_decay: 0, clip_norm: 1}
# louaaron/Score-Entropy-Discrete-Diffusion: configs/config.yaml, with the steps that its author reports
sedd-small:
  train: {steps: 400000, batch_size: 512}
  optimizer: {learning_rate: 3.0e-4, warmup: 2500, beta2: 0.999, epsilon: 1.0e-8, weight_decay: 0, clip_norm: 1}
# Austin et al. (2021), appendix B.2, with the vocabulary in google-research's d3pm/text
d3pm-lm1b:
  model: {width: 768, layers: 12, heads: 12}
  data: {vocab_size: 8192, seq_len: 128}
  train: {steps: 1000000, batch_size: 512}
  optimizer: {learning_rate: 5.0e-4, warmup: 10000, schedule: inverse_sqrt}
# Nie et al. (2025), section 2.2, and the released model's config.json
llada-8b:
  objective: {short_share: 0.01}
  model: {width: 4096, layers: 32, heads: 32, ffn_width: 12288, gated: true, activation: silu, bias: false, norm: rms,
          norm_epsilon: 1.0e-5, first_norm: true, embedding_norm: false, head_dense: false, window: null,
          rope_theta: 500000, tied_head: false}
  data: {vocab_size: 126464, seq_len: 4096}
  train: {batch_size: 1280}
  optimizer: {learning_rate: 4.0e-4, warmup: 2000, final_ratio: 0.025, weight_decay: 0.1}
# Li et al. (2022), the appendix on hyperparameters
diffusion-lm-base:
  objective: {vector_width: 128}
  model: {width: 768, layers: 12, heads: 12, dropout: 0.1}
  data: {seq_len: 64}
  train: {steps: 800000, batch_size: 64}
  optimizer: {learning_rate: 1.0e-4, schedule: linear, weight_decay: 0, clip_norm: 1}
# Mikolov et al. (2013), both papers
cbow-news:
  objective: {width: 300, window: 4, output: hierarchical}
  optimizer: {learning_rate: 0.025}
skipgram-news:
  objective: {width: 300, window: 5, negatives: 15, subsample: 1.0e-5}
  data: {min_count: 5}
# Bengio et al. (2003), section 4 and table 1
nplm-brown:
  model: {width: 100, embedding_width: 60, window: 4}
  data: {min_count: 4}
# allenai/bilm-tf: bin/train_elmo.py. The width is that of both directions
elmo-original:
  objective: {samples: 8192}
  model: {width: 1024, layers: 2, embedding_width: 16, filters: [32, 32, 64, 128, 256, 512, 1024], dropout: 0.1}
  optimizer: {clip_norm: 10}
# The released models' config.json
bert-base:
  model: {width: 768, layers: 12, heads: 12, norm_epsilon: 1.0e-12, segment_types: 2, dropout: 0.1}
  data: {vocab_size: 30522, seq_len: 512}
roberta-base:
  model: {width: 768, layers: 12, heads: 12, norm_epsilon: 1.0e-5, segment_types: 1, dropout: 0.1}
  data: {vocab_size: 50265, seq_len: 512}
modernbert-base:
  model: {width: 768, layers: 22, heads: 12, ffn_width: 1152, norm_epsilon: 1.0e-5, window: 64, global_every: 3,
          window_rope_theta: 10000}
  data: {vocab_size: 50368}
gpt2-small:
  model: {width: 768, layers: 12, heads: 12, norm_epsilon: 1.0e-5, activation: gelu_tanh}
  data: {vocab_size: 50257, seq_len: 1024}
t5-1.1-base:
  model: {width: 768, layers: 12, heads: 12, ffn_width: 2048, gated: true, norm_epsilon: 1.0e-6, relative_buckets: 32,
          relative_max_distance: 128, tied_head: false}
""")


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipe_has_the_published_values(recipe):
    config = blankverse.load_config(recipe)
    resolved = (Baseline if is_baseline(config) else Objective).of(config).config
    ours, published = flatten(resolved.model_dump(mode="json")), flatten(PUBLISHED[recipe])
    assert {key: ours[key] for key in published} == published


def test_llada_still_has_a_class_to_export_to():
    model = blankverse.load_config("llada-8b").sized_model()
    assert select_family(model, "masked-lm", word_tokenizer()).architecture == "EuroBertForMaskedLM"
