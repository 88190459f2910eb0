# Each target sets up all that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
BUILD_FILES := $(wildcard pyproject.toml setup.py MANIFEST.in) $(shell find plugins -name '*.[ch]')

.PHONY: demo test test-models lint bench validate-ipu
# Two installations into one environment must not overlap.
.NOTPARALLEL:

demo: .venv/installed-demo
	$(BIN)/python examples/digits.py

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses auto $(ARGS)

test-models: .venv/installed-models
	$(BIN)/python -m pytest tests_models $(ARGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

validate-ipu: .venv/installed-test
	$(BIN)/python -m popart_devices.ipu.validation --plot docs/ipu-validation.svg

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: $(BUILD_FILES) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
