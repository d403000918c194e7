# Fill in the middle on a small Llama and the built-in source code; about two minutes on two cores
extends: llama-tiny
objective: {name: fim}
