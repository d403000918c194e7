# Replaced-token detection on ELECTRA-base's 110M shape, with a generator a third as wide
extends: bert-base
objective: {name: rtd, generator_size: 0.3333}
model: {preset: electra}
train: {steps: 766000}
optimizer: {learning_rate: 2.0e-4}
