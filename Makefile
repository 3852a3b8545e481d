PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Without bytecode, every process that a test or benchmark starts would compile its SDKs anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-clouds test-faults lint schemas pins

install: $(INSTALLED)

$(INSTALLED): requirements/dev.txt requirements/uv.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --require-hashes -r requirements/uv.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --require-hashes -r requirements/dev.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

demo: $(INSTALLED)
	$(BIN)/gpufleet demo

PYTEST := $(BIN)/pytest -q -n 3 --dist loadfile
FAULTS := tests/faults tests/store/test_repair.py
# Each of these has a target of its own, so that `make test` stays quick.
APART := $(FAULTS) tests/clouds tests/interop tests/apiserver tests/athena tests/deployed

test: $(INSTALLED)
	$(PYTEST) $(APART:%=--ignore %)

test-clouds: $(INSTALLED)
	$(PYTEST) tests/clouds

test-faults: $(INSTALLED)
	$(PYTEST) $(FAULTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: $(INSTALLED)
	GPUFLEET_DESCRIBE_FIELDS=1 $(BIN)/python schemas/generate.py schemas/json

COMPILE = $(BIN)/uv pip compile --quiet --universal --generate-hashes --no-header --python-version 3.11

pins:
	$(COMPILE) pyproject.toml --extra deploy --group dev -o requirements/dev.txt
	echo uv | $(COMPILE) - --constraint requirements/dev.txt --no-annotate -o requirements/uv.txt
	$(MAKE) deploy-pins interop-pins bench-pins

-include make/*.mk
