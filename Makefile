PYTHON ?= python3
PYTHONS ?= 3.10 3.13
BIN := .venv/bin
QUICK := 'tests/unit tests/local' --ignore tests/local/slow
SLOW := 'tests/local/slow tests/simulation tests/lab tests/aws'
# How many pytest processes run side by side. With ARGS it is plain pytest, unless these are given.
LANES ?= $(if $(ARGS),,5)
QUICK_LANES ?= $(if $(ARGS),,2)

.PHONY: demo test test-labs test-pythons test-boot labs lab-packages simulate bench lint docs lock

demo: .venv/installed
	@$(BIN)/clustertool demo

test: .venv/quick
	@LANES=$(QUICK_LANES) scripts/run-tests.sh $(QUICK) $(ARGS)

test-labs: labs
	@LANES=$(LANES) scripts/run-tests.sh $(SLOW) $(ARGS)

test-pythons: $(PYTHONS:%=test-python-%)

test-python-%: .venv/quick
	@LANES=$(QUICK_LANES) scripts/test-python.sh $* $(QUICK) $(ARGS)

labs: .venv/installed lab-packages

lab-packages:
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

.venv/quick: requirements.lock pyproject.toml
	PYTHON=$(PYTHON) scripts/install.sh quick
	touch $@

.venv/installed: requirements.lock pyproject.toml
	PYTHON=$(PYTHON) scripts/install.sh all
	touch .venv/quick $@
