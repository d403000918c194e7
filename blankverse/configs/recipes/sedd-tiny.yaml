# Score entropy with absorbing noise, on a small ModernBERT; about two minutes on two cores
extends: mdlm-tiny
objective: {name: sedd}
