# Replaced-token detection on ELECTRA-large's 335M shape, with 25% masked and a generator a quarter as wide
extends: bert-large
objective: {name: rtd, rate: 0.25, generator_size: 0.25}
model: {preset: electra}
train: {steps: 400000, batch_size: 2048}
optimizer: {learning_rate: 2.0e-4}
