# Block diffusion in blocks of 16 tokens, at the size of BD3-LM's OpenWebText model
# The paper's model takes its first 850,000 steps as `mdlm-small`, and only the rest with this objective.
extends: mdlm-small
objective: {name: block-diffusion, block_size: 16}
