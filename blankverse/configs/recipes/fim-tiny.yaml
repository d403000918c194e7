# Fill in the middle on a small Llama; about two minutes on two cores
extends: llama-tiny
objective: {name: fim}
