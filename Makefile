PYTHON ?= python3
VENV ?= .venv
VLLM ?= .venv-vllm
OPENENV ?= .venv-openenv
OLDEST ?= .venv-oldest
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Only what is imported gets compiled, and once: the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs gpu quick test test-agents-sdk test-install test-oldest test-openenv test-others test-pytest test-vllm

demo: $(VENV)/.installed
	$(BIN)/rollwise demo

docs: $(VENV)/.installed-dev
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python tests/families.py

gpu: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu.py $(if $(SMALL),--small)

quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet tests/released/test_runs.py tests/algorithms/test_grpo.py tests/test_docs.py

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs 2 test-pytest test-others

test-pytest: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# These run beside pytest, so a thread that waits must not spin.
test-others: $(VENV)/.installed-dev
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(MAKE) gpu SMALL=1
	OMP_WAIT_POLICY=passive $(MAKE) test-oldest

# rollwise is not installed there, so the GPU check runs as on a bare checkout.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python benchmarks/gpu.py --small --out runs/oldest.json
	PYTHONPATH=src $(OLDEST)/bin/pytest --quiet -p no:cacheprovider tests/models/test_whole.py -k "qwen3_5 or export or plain_numbers"

test-install: $(VENV)/.installed-dev
	$(BIN)/pytest tests/installed

test-vllm: $(VENV)/.installed-dev $(VLLM)/.installed
	ROLLWISE_VLLM_PYTHON=$(VLLM)/bin/python $(BIN)/pytest tests/real_vllm

test-openenv: $(VENV)/.installed-dev $(OPENENV)/.installed
	ROLLWISE_OPENENV_PYTHON=$(OPENENV)/bin/python $(BIN)/pytest tests/real_openenv

test-agents-sdk: $(VENV)/.installed-dev
	$(INSTALL) openai-agents==0.30.0
	$(BIN)/pytest tests/real_agents_sdk

# Without its web interface and its model clients, which a server can do without.
$(OPENENV)/.installed:
	$(PYTHON) -m venv $(OPENENV)
	$(OPENENV)/bin/pip install --quiet --no-compile --no-deps openenv==0.10.0
	$(OPENENV)/bin/pip install --quiet --no-compile fastmcp==3.4.17 fastapi requests
	touch $@

# The lowest versions that pyproject.toml allows together. On Linux that PyTorch is a CUDA build, of 5 GB.
$(OLDEST)/.installed: pyproject.toml | $(VENV)/.installed-dev
	$(BIN)/uv venv --quiet --clear --python 3.11 $(OLDEST)
	$(BIN)/uv pip install --quiet --no-cache --python $(OLDEST) --resolution lowest-direct --requirements pyproject.toml --extra lora
	$(BIN)/uv pip install --quiet --no-cache --python $(OLDEST) --constraint constraints.txt pytest pytest-timeout
	touch $@

$(VLLM)/.installed: tests/real_vllm/install.py
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@
