PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find funcrnn -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml CMakeLists.txt $(shell find funcrnn -name CMakeLists.txt)
DEMO_STEPS ?= 400

.PHONY: demo test lint docs clean

demo: $(VENV)/.package
	$(BIN)/funcrnn train --steps $(DEMO_STEPS) --out demo.safetensors
	$(BIN)/funcrnn sample demo.safetensors

test: $(VENV)/.group-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(shell find tests -name '*.cc' -o -name '*.h')

clean:
	rm -rf $(VENV) build dist site demo.safetensors

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "funcrnn needs Python 3.11 or later: run make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	@touch $@

$(VENV)/.package: $(VENV)/.created $(BUILD_FILES) $(NATIVE)
	$(BIN)/python -m pip install -q --editable .
	@touch $@

# One of pyproject.toml's dependency groups.
$(VENV)/.group-%: pyproject.toml | $(VENV)/.package
	$(BIN)/python -m pip install -q --group $*
	@touch $@
