# uv finds or downloads the Python in .python-version, and installs the wheels in uv.lock.
# If uv is not on PATH, it is installed from PyPI into .uv, by any Python 3.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
SYNC := $(UV) sync --quiet --frozen --inexact --no-build
BIN := .venv/bin
COMPILE_KERNELS := $(BIN)/python -c "from kan_engine.warmup import compile_cpu_kernels; compile_cpu_kernels()"
MARKERS ?= not slow
# Each process starts a server of its own, so more than one for each core is slower.
PYTEST_OPTIONS := --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Without cached bytecode, every test process would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint kernels test test-all check-python3.12

install: .venv/installed
	$(SYNC) --compile-bytecode
	$(COMPILE_KERNELS)

demo: .venv/installed
	$(BIN)/python examples/demo.py

lint: .venv/installed-dev
	$(UV) lock --quiet --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# Compiled once here, so that the test processes do not each do it.
kernels: .venv/installed-dev
	$(COMPILE_KERNELS)

test: .venv/installed-dev
	$(MAKE) --jobs 2 kernels lint $(EXTRA_CHECKS)
	$(BIN)/pytest $(PYTEST_OPTIONS) -m '$(MARKERS)'

test-all:
	$(MAKE) test MARKERS= EXTRA_CHECKS=check-python3.12

# GPU hosts run kan_engine and benchmarks from source, often on an older Python.
check-python3.12: | $(UV)
	mkdir -p build
	$(UV) export --quiet --frozen --no-emit-project --output-file build/requirements.txt
	$(UV) run --quiet --no-project --isolated --no-build --python 3.12 \
		--with-requirements build/requirements.txt -m tests.import_modules kan_engine benchmarks

.venv/installed: pyproject.toml uv.lock .python-version | $(UV)
	$(SYNC)
	touch $@

.venv/installed-dev: pyproject.toml uv.lock .python-version | $(UV)
	$(SYNC) --extra dev
	touch $@ .venv/installed

# In this directory, pyenv would refuse to start Python unless it had the one in .python-version.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --only-binary :all: uv
