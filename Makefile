PYTHON ?= python3
BIN := .venv/bin
# Compiling every module at install takes minutes, so Python keeps the bytecode of those that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env test test-all lint demo bench gpu-check wheels

env: .venv/installed

# The second has only what Lockstep needs to run, and so is ready sooner.
.venv/installed: PACKAGE = .[dev]
.venv/installed-without-tools: PACKAGE = .
.venv/installed .venv/installed-without-tools: pyproject.toml constraints.txt setup.py $(wildcard ops/*.* ops/*/*)
	$(PYTHON) -m venv .venv
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable '$(PACKAGE)'
	touch $@

PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: env
	$(PYTEST) -m 'not hub and not slow'

test-all: env
	$(PYTEST)

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: env
	$(BIN)/python examples/demo.py runs/demo

# PART names some parts of benchmarks/parts.py; DRY_RUN=1 lists them with their commands. docs/gpu-check.md has the rest.
RUN = $(PART) $(if $(DRY_RUN),--dry-run) $(if $(REHEARSE),--rehearse)
RUN += $(if $(MINUTES),--minutes $(MINUTES)) $(if $(RESULTS),--results "$(RESULTS)")

# The main job is what a newcomer runs first, and needs no development tools.
BENCH_ENV = env
ifeq ($(strip $(PART))$(wildcard .venv/installed),main-job)
BENCH_ENV = .venv/installed-without-tools
endif

bench: $(BENCH_ENV)
	$(BIN)/python benchmarks/run.py bench $(RUN)

# What `make gpu-check WHEELS=wheels` needs on an offline machine with Python 3.12, torch 2.11 and nvcc.
wheels:
	$(PYTHON) benchmarks/wheels.py "$(or $(WHEELS),wheels)"

# With WHEELS=FOLDER it needs no network: $(PYTHON) has torch, and the folder has whatever else is missing.
gpu-check:
ifdef WHEELS
	$(PYTHON) benchmarks/run.py gpu-check $(RUN) --wheels "$(WHEELS)"
else
ifeq ($(DRY_RUN)$(REHEARSE),)
	@nvidia-smi -L 2>/dev/null || { echo "gpu-check needs a CUDA GPU, and nvidia-smi finds none; REHEARSE=1 runs it on the CPU" >&2; exit 1; }
endif
	$(MAKE) env
	$(BIN)/python benchmarks/run.py gpu-check $(RUN)
endif
