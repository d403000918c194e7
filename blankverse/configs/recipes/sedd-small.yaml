# Score entropy with absorbing noise, at the size of SEDD's small model
extends: mdlm-small
objective: {name: sedd, strata: 512}
train: {steps: 400000}
