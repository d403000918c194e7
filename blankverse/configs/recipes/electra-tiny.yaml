# Replaced-token detection on a small ELECTRA; about two minutes on two cores
extends: bert-tiny
objective: {name: rtd, generator_size: 0.5}
model: {preset: electra}
train: {steps: 700}
