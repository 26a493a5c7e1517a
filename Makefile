PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint egl

demo: .venv/installed egl
	$(BIN)/adversarial-gym evaluate cheetah-run --episodes 1 --no-controls \
		--attack sign-noise --attack seba --animation demo.gif

test: .venv/installed-dev egl
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

egl:
	@scripts/ensure-egl

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dmc]"
	$(BIN)/pip install --no-deps dm_control
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	$(BIN)/pip install --no-deps dm_control
	@touch $@ .venv/installed
