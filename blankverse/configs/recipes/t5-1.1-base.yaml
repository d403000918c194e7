# Span corruption on T5 1.1 base's 250M shape, with no dropout
extends: t5-base
model: {preset: t5-1.1, ffn_width: 2048, dropout: 0, ffn_dropout: 0, attention_dropout: 0}
train: {steps: 1000000, batch_size: 2048}
