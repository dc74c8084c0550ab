PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-long lint format bench bench-peers

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1" "maturin>=1.9.4,<2"
	touch $@

# Builds the extension, and installs the package and its development tools into the environment.
install: $(VENV)/.ready
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --locked --quiet

demo: install
	$(BIN)/boxps demo

test: install
	cargo test --locked
	$(BIN)/pytest

# The same property tests, on many more cases.
test-long: install
	PROPTEST_CASES=5000 cargo test --locked
	$(BIN)/pytest --hypothesis-profile=long

lint: install
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets --all-features -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml boxps._core

format: install
	cargo fmt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench:
	cargo bench --locked

# Pass options as in: make bench-peers ARGS="step load --rounds 9"
bench-peers: install
	$(BIN)/python benches/peers/run.py $(ARGS)
