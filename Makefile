PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-labs test-pythons test-boot labs simulate bench lint docs lock

demo: .venv/installed
	@$(BIN)/clustertool demo

test: .venv/installed
	@scripts/run-tests.sh quick $(ARGS)

test-labs: labs
	@scripts/run-tests.sh labs $(ARGS)

test-pythons: .venv/installed
	@scripts/test-pythons.sh $(ARGS)

labs: .venv/installed
	scripts/lab-packages.sh
	scripts/guest-packages.sh
	scripts/slurm-packages.sh
	scripts/openssh-packages.sh
	scripts/browser-packages.sh

test-boot: .venv/installed
	scripts/lab-packages.sh
	scripts/boot-image.sh
	$(BIN)/python -m pytest tests/boot $(ARGS)

simulate: .venv/installed
	PYTHONPATH=remote $(BIN)/python -m tests.simulation $(ARGS)

bench: .venv/installed
	@scripts/lab-packages.sh
	@scripts/bench-peers.sh
	@$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=remote $(BIN)/lint-imports --no-logo

docs: .venv/installed
	$(BIN)/python scripts/reference.py docs/reference.md

lock:
	scripts/lock.sh

.venv/installed: requirements.lock pyproject.toml
	@# Debian's Python comes without ensurepip, so its own pip may have to seed the environment.
	$(PYTHON) -m venv .venv >/dev/null 2>&1 || { $(PYTHON) -m venv --without-pip .venv && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet pip; }
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
