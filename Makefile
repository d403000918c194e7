PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
PYTEST = $(VENV)/bin/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-all lint docs bench

# Train a small BERT on the built-in corpus and export it. Run again, it resumes.
demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/blankverse train bert-tiny run.dir=runs/demo
	$(DEMO_VENV)/bin/blankverse export runs/demo --out runs/demo-hf --overwrite

test: $(VENV)/.installed
	$(PYTEST) -m "not slow and not wide"

# Real processes and real signals.
test-slow: $(VENV)/.installed
	$(PYTEST) -m "slow and not wide"

test-all: $(VENV)/.installed
	$(PYTEST)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python docs/write_settings.py

bench: $(VENV)/.installed
	$(VENV)/bin/python benchmarks/versus_transformers.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[test]"
	touch $@

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@
