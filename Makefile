MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
INSTALLER := $(BIN)/pip

.PHONY: serve test lint pytest

serve: .venv/.serve
	$(BIN)/plait serve --model-path "$(MODEL)" $(ARGS)

test: .venv/.test
	$(MAKE) --jobs 2 --no-print-directory lint pytest

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror src/plait/ops/cpu/c/*.[ch]
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/.test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(PYTHON) scripts/install_torch.py $(BIN)/python
	touch $@

.venv/.serve: .venv/.torch pyproject.toml
	$(INSTALLER) install --quiet --editable .
	touch $@

.venv/.test: .venv/.torch pyproject.toml
	$(INSTALLER) install --quiet --editable ".[dev]"
	touch $@ .venv/.serve
