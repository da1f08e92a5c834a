# Each target installs what it needs into $(VENV), which $(BOOTSTRAP) creates.
# `make test PYTHON=python3` uses that interpreter's environment as it is, and installs nothing.
VENV ?= .venv
BOOTSTRAP ?= python3
SPEC ?= plans/bert-ffn.yaml
GPU_WORKERS ?= auto --maxprocesses 16
FIGURES ?= build/figures
LOWEST ?= build/lowest
SMALL ?= build/small

ifdef PYTHON
installed =
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := $(VENV)/bin/python
installed = $(addprefix $(VENV)/.has-,$(1))
endif
unexport PYTHON

KIMECTL := $(PYTHON) -m kimectl
FIND_GPU := $(PYTHON) -c 'import sys; sys.tracebacklimit = 0; import kimectl.runtime.core.device as d; d.find_gpu()'
PLAN := build/demo.kime
# Between them, these tests use every dependency.
LOWEST_TESTS := $(patsubst %,tests/host/test_%.py,bindings dtypes gate_statistics golden imports manual \
	ops_reference page plan_commands spec_load weights) \
	$(patsubst %,tests/compile/test_%.py,cluster command_line compile_command golden_lock mixed_files)

.PHONY: demo demo-gpu demo-cpu test test-lowest test-small test-gpu require-gpu figures figure-tables lint
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

demo: $(call installed,base)
	$(KIMECTL) compile $(SPEC) -o $(PLAN)
	$(KIMECTL) inspect $(PLAN)
	@if $(FIND_GPU) 2>/dev/null; then where=gpu; else where=cpu; fi; $(MAKE) demo-$$where

demo-gpu: $(call installed,cublas)
	$(KIMECTL) run $(PLAN) --check
	$(KIMECTL) bench $(PLAN)

demo-cpu:
	$(KIMECTL) run $(PLAN) --check --device cpu
	@echo "There is no GPU here: the kernels were compiled, but the demo ran the NumPy reference and timed nothing."

test: $(call installed,dev)
	$(PYTHON) -m pytest -n auto

# In an environment of its own, with the lowest version of each dependency that pyproject.toml allows.
test-lowest: $(call installed,dev)
	$(PYTHON) -m uv venv --quiet --clear --python $(PYTHON) $(LOWEST)
	$(PYTHON) -m uv pip install --python $(LOWEST) --only-binary :all: --resolution lowest-direct \
		--requirements pyproject.toml --extra cluster
	$(PYTHON) -m uv pip install --quiet --python $(LOWEST) hypothesis pytest pytest-timeout pytest-xdist safetensors
	PYTHONPATH=$(CURDIR) $(LOWEST)/bin/python -m pytest -n auto $(LOWEST_TESTS)

# Follows "A small install" in docs/runtime.md, in an environment of its own.
test-small: $(call installed,dev)
	$(PYTHON) -m tests.small_install.install $(SMALL)

# The GPU is looked for before the large packages are installed. `ALL=1` runs every case of every test.
# Each worker has a core, so numpy's and torch's own threads would only fight the other workers.
test-gpu: require-gpu $(call installed,dev cublas test-gpu)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest tests/gpu -n $(GPU_WORKERS) --dist worksteal -m "not alone" $(if $(ALL),,--sample)
	$(if $(ALL),$(PYTHON) -m pytest tests/gpu -m alone)

# `make figures ONLY="conv fp8"` measures only those groups, and `RESUME=1` skips those that are done.
figures: require-gpu $(call installed,cublas test-gpu)
	$(PYTHON) -m tests.perf.figures measure $(FIGURES) $(ONLY) $(if $(RESUME),--resume)

figure-tables: $(call installed,base)
	$(PYTHON) -m tests.perf.figures publish $(FIGURES) --page docs/performance.md --plot docs/ratios.svg

require-gpu: $(call installed,base)
	@$(FIND_GPU)

lint: $(call installed,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

$(VENV)/bin/pip:
	@$(BOOTSTRAP) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kimectl needs Python 3.11 or later; name one, as in: make BOOTSTRAP=python3.12")'
	$(BOOTSTRAP) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.$(if $(filter-out base,$*),[$*])'
	@touch $@
