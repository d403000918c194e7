PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
PYTEST = $(VENV)/bin/pytest --numprocesses 2 --dist worksteal
# The newer huggingface_hub lists a pytest plug-in that the older one lacks.
FAMILIES_UNDER_4 = PYTHONPATH=$(VENV)/transformers4 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin \
	$(addprefix tests/huggingface/test_,families.py reading.py tokenizer.py)

.PHONY: demo test test-slow test-transformers4 test-all lint docs bench

# Train a small BERT on the built-in corpus and export it. Run again, it resumes.
demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/blankverse train bert-tiny run.dir=runs/demo
	$(DEMO_VENV)/bin/blankverse export runs/demo --out runs/demo-hf --overwrite

test: $(VENV)/.installed
	$(PYTEST) -m "not slow and not wide"

# Real processes, real signals and real checkpoints.
test-slow: $(VENV)/.installed
	$(PYTEST) -m "slow and not wide"

# Every family again, with the last transformers 4 in front of the installed one.
test-transformers4: $(VENV)/transformers4/.installed
	$(FAMILIES_UNDER_4) -m "not wide"

test-all: $(VENV)/transformers4/.installed
	$(PYTEST)
	$(FAMILIES_UNDER_4)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python docs/write_settings.py

bench: $(VENV)/.installed
	$(VENV)/bin/python benchmarks/versus_transformers.py
	$(VENV)/bin/python benchmarks/input_pipeline.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[test]"
	touch $@

$(VENV)/transformers4/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(VENV)/bin/pip install --quiet --no-deps --target $(@D) "transformers==4.57.*" "tokenizers==0.22.*" \
		"huggingface_hub==0.36.*" requests urllib3 charset-normalizer
	touch $@

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@
