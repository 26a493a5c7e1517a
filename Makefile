PYTHON ?= python3
BIN := .venv/bin
ROBOT_PYTHON ?= python3.12
ROBOTS := .venv/robots

.PHONY: demo docs test test-robots lint egl

demo: .venv/installed egl
	$(BIN)/adversarial-gym evaluate cheetah-run --episodes 1 --no-controls \
		--attack sign-noise --attack seba --animation demo.gif
	$(BIN)/adversarial-gym audit cheetah-run --render-quality fast --max-steps 60 \
		--epsilon 8/255 --attack pgd:queries=3 --out report

docs: .venv/installed-dev
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CHANGELOG.md LICENSE NOTICE agents benchmarks docs envs build/manual
	$(BIN)/zensical build --strict

test: .venv/installed-dev egl
	$(BIN)/python -m compileall -q adversarial_gym  # or each process that a test starts may do so anew
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-robots: $(ROBOTS)/installed egl
	$(ROBOTS)/bin/pytest tests/robots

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

# LeRobot needs Python 3.12. The torch is Isaac Lab's, and the oldest that pyproject.toml allows.
$(ROBOTS)/installed: pyproject.toml
	$(ROBOT_PYTHON) -m venv $(ROBOTS)
	$(ROBOTS)/bin/pip install uv
	$(ROBOTS)/bin/uv pip install --python $(ROBOTS) --editable ".[lerobot,vision]" \
		"lerobot[diffusion]" "torch==2.11.*" hypothesis pytest
	$(ROBOTS)/bin/uv pip install --python $(ROBOTS) --no-deps metaworld
	@touch $@
