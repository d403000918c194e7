PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
# jax-triton needs Python 3.12 or later.
NEWER_PYTHON ?= $$(bash .ci/python-3.12)
DEMO_VENV ?= .venv-demo
# Python compiles the few modules that are imported, and keeps them. pip would compile them all, for minutes.
PIP_INSTALL = $(VENV)/bin/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(VENV)/bin/pytest --numprocesses 2 --dist worksteal
# The newer huggingface_hub lists a pytest plug-in that the older one lacks.
FAMILIES_UNDER_4 = PYTHONPATH=$(VENV)/transformers4 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin \
	$(addprefix tests/huggingface/test_,families.py reader.py tasks.py tokenizer.py)
WITH_LIBTPU = PYTHONPATH=$(abspath $(VENV))/libtpu $(PYTEST) tests/launch/test_plans.py
BESIDE_SLURM = unshare --net --uts $(VENV)/bin/python tests/launch/slurm_cluster.py \
	$(VENV)/bin/pytest tests/launch/test_slurm.py

.PHONY: demo test test-slow test-smoke test-wheel test-fresh-wheels test-transformers4 test-tpu test-tpu-all \
	test-cuda test-slurm test-all soak lint docs bench

# Train a small BERT on the built-in corpus and export it. Run again, it resumes.
demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/blankverse train bert-tiny run.dir=runs/demo
	$(DEMO_VENV)/bin/blankverse export runs/demo --out runs/demo-hf --overwrite

test: $(VENV)/.installed
	$(PYTEST) -m "not (slow or wide or tpu or cuda or slurm)"

# Real processes, real signals, real checkpoints and longer training.
test-slow: $(VENV)/.installed
	$(PYTEST) -m "slow and not wide"

# Of those: two hosts that choose a kernel, are killed and resume; that kernel for an H100; `doctor`; cloud jobs.
test-smoke: $(VENV)/.installed
	$(PYTEST) -m "smoke"

test-wheel: $(VENV)/.installed
	bash .ci/check-wheel --over $(abspath $(VENV))/bin/python

# With only the declared dependencies, and so with no PyTorch, under both Pythons.
test-fresh-wheels: $(VENV)/.installed
	bash .ci/check-wheel --fresh $(PYTHON)
	bash .ci/check-wheel --fresh $(NEWER_PYTHON) t5-tiny electra-tiny

# Every family again, with the last transformers 4 in front of the installed one.
test-transformers4: $(VENV)/transformers4/.installed
	$(FAMILIES_UNDER_4) -m "not wide"

# Steps compiled for TPU slices. libtpu is kept off the path of every other test.
test-tpu: $(VENV)/libtpu/.installed
	$(WITH_LIBTPU) -m "tpu and not wide"

test-tpu-all: $(VENV)/libtpu/.installed
	$(WITH_LIBTPU) -m tpu

# Steps compiled for GPUs, with none present. CUDA's packages take 4 GB, in an environment of their own.
test-cuda: $(VENV)/.installed $(CUDA_VENV)/.installed
	CUDA_PYTHON=$(abspath $(CUDA_VENV))/bin/python $(PYTEST) tests/launch/test_gpu_plans.py

# As root, with Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-slurm: $(VENV)/.installed
	$(BESIDE_SLURM) -m "not wide"

test-all: $(VENV)/.lm-eval $(VENV)/.kenlm $(VENV)/transformers4/.installed
	$(PYTEST) -m "not (tpu or cuda or slurm)"
	$(FAMILIES_UNDER_4)
	$(BESIDE_SLURM)
	$(MAKE) test-fresh-wheels test-cuda
	bash .ci/with-libtpu test-tpu-all

soak: $(VENV)/.installed
	$(VENV)/bin/python -m tests.soak
	$(VENV)/bin/python -m tests.soak --s3 --faults 14

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python docs/write_settings.py

bench: $(VENV)/.installed
	$(VENV)/bin/python benchmarks/versus_peers.py
	$(VENV)/bin/python benchmarks/overheads.py
	$(VENV)/bin/python benchmarks/input_pipeline.py
	$(VENV)/bin/python benchmarks/bucket_requests.py
	$(VENV)/bin/python benchmarks/masking.py
	$(VENV)/bin/python benchmarks/fim_speed.py
	$(VENV)/bin/python benchmarks/generation.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable ".[test]"
	touch $@

$(VENV)/transformers4/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --target $(@D) "transformers==4.57.*" "tokenizers==0.22.*" \
		"huggingface_hub==0.36.*" requests urllib3 charset-normalizer
	touch $@

# The harness needs accelerate for the model of its own that ours is held against.
$(VENV)/.lm-eval: $(VENV)/.installed
	$(PIP_INSTALL) --editable ".[lm-eval]" accelerate
	touch $@

# Built from source, so it needs a C++ compiler.
$(VENV)/.kenlm: $(VENV)/.installed
	$(PIP_INSTALL) kenlm
	touch $@

# The release that the installed JAX asks for.
$(VENV)/libtpu/.installed: $(VENV)/.installed
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --target $(@D) "$$($(VENV)/bin/python -c \
		'from importlib.metadata import requires; print(next(r for r in requires("jax") if "libtpu" in r).split(";")[0])')"
	touch $@

$(CUDA_VENV)/.installed: pyproject.toml
	$(NEWER_PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --editable ".[cuda]"
	touch $@

$(DEMO_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --no-compile --editable .
	touch $@
