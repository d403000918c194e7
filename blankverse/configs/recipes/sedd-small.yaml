# Score entropy with absorbing noise, at the size of SEDD's small model
extends: mdlm-small
objective: {name: sedd}
train: {steps: 400000}
