PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STANDIN := $(abspath target/standin)
CXX_SOURCES := $(wildcard src/device/cuda/kernels/*.cu* tests/standin/*/*.cpp tests/standin/*/*.h tests/stores/*.cpp)
CARGO_INCREMENTAL ?= 1
DEVELOP := CARGO_INCREMENTAL=$(CARGO_INCREMENTAL) VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --locked --quiet
ON_STANDIN := LD_LIBRARY_PATH=$(STANDIN) BOXPS_TEST_DEVICE=cuda
# `test-cpu` in parts, for CI to run side by side. The part `rest` has all other folders.
PART_job := job graph history
PART_ranks := distributed project gate nn
PART_serving := serving saving
NAMED_FOLDERS := $(PART_job) $(PART_ranks) $(PART_serving)
STANDIN_TESTS ?= device or cuda or standin
OLDEST := target/oldest
TORCHREC := target/torchrec
FIRST_RELEASE := f3e52c6a0b8b625e0ea1cb4e9564b8833815a7d0
RELEASE_WHEELS ?= target/first-release/wheel
RELEASE := target/first-release/package
OLDEST_PYTHON ?= python3.11
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 45

.PHONY: install demo lint lint-rust format kernels dist bench bench-peers bench-scale bench-storage bench-saves bench-tables bench-precision bench-accuracy bench-serving bench-ranking bench-ranks fuzz
.PHONY: test test-rust test-cpu test-cpu-rest test-standin test-long test-races test-gpu test-oldest test-torchrec test-release

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1" "maturin>=1.9.4,<2"
	touch $@

# Builds the extension, and installs the package and its development tools into the environment.
install: $(VENV)/.ready
	$(DEVELOP) --group tools

# Compiling every module of every package would take longer than the demo.
demo: export PIP_COMPILE := false
demo: $(VENV)/.ready
	$(DEVELOP)
	$(BIN)/boxps demo

test: test-cpu-job test-cpu-ranks test-standin test-cpu-serving test-cpu-rest test-rust

# The unit tests take seconds, and a minute to optimize. Unoptimized kernels need a large stack.
test-rust:
	RUST_MIN_STACK=268435456 cargo test --locked --lib --config profile.dev.package.boxps.opt-level=0
	cargo test --locked --test '*'
	cargo test --locked --doc

test-cpu: install
	$(BIN)/pytest $(ARGS)

test-cpu-%: install
	$(BIN)/pytest $(addprefix tests/,$(PART_$*)) $(ARGS)

test-cpu-rest: install
	$(BIN)/pytest $(addprefix --ignore=tests/,$(NAMED_FOLDERS)) $(ARGS)

# The tests that concern a device, with device="cuda" and a stand-in for the driver. It needs x86-64 Linux.
test-standin: install
ifeq ($(shell uname -sm),Linux x86_64)
	$(BIN)/python tests/standin/__init__.py $(STANDIN)
	$(ON_STANDIN) $(BIN)/pytest -m "$(STANDIN_TESTS)" $(ARGS)
endif

# The same property tests, on many more cases, and all other tests on the stand-in too.
test-long: install
	PROPTEST_CASES=5000 cargo test --locked
	$(BIN)/pytest --hypothesis-profile=long
	$(MAKE) test-standin STANDIN_TESTS="not heavy"
	$(MAKE) test-standin STANDIN_TESTS=heavy
	$(MAKE) test-races
	$(MAKE) test-oldest
	$(MAKE) test-torchrec
	$(MAKE) test-release

# The thread pool and the row pins under ThreadSanitizer. Needs a nightly toolchain and llvm-symbolizer.
# Naming the target keeps the flags from build scripts.
test-races:
	RUSTFLAGS="-Zsanitizer=thread -Cunsafe-allow-abi-mismatch=sanitizer" \
	TSAN_OPTIONS="halt_on_error=1 suppressions=$(abspath tests/races.supp)" \
	CARGO_PROFILE_DEV_DEBUG=line-tables-only \
	cargo +nightly test --locked --lib --features race-check --target host-tuple \
		--target-dir target/races race_tests -- --test-threads 1

# The tests with the oldest Python and libraries that pyproject.toml allows. It takes another 6 GB.
test-oldest: $(VENV)/.ready
	$(OLDEST_PYTHON) -m venv --without-pip $(OLDEST)
	rm -f $(OLDEST)/*.whl
	$(BIN)/maturin build --release --locked --quiet --out $(OLDEST)
	$(BIN)/python tools/oldest.py > $(OLDEST)/requirements.txt
	$(BIN)/pip --python $(OLDEST) install --quiet --group tests --requirement $(OLDEST)/requirements.txt
	$(BIN)/pip --python $(OLDEST) install --quiet --force-reinstall --no-deps $(OLDEST)/*.whl
	$(OLDEST)/bin/pytest $(ARGS)

# boxps.nn against TorchRec and FBGEMM, which are built for one release of torch.
test-torchrec: install
	$(PYTHON) -m venv --without-pip $(TORCHREC)
	$(BIN)/pip --python $(TORCHREC) install --quiet --group torchrec
	$(BIN)/pip --python $(TORCHREC) install --quiet --no-deps torchrec==1.8.0
	PYTHONPATH=python $(TORCHREC)/bin/python -m pytest --noconftest tests/nn/test_torchrec.py $(ARGS)

# What a wheel of the first release stores, opened and resumed by this code. It needs git's history.
test-release: install | $(RELEASE_WHEELS)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(RELEASE) $(RELEASE_WHEELS)/*.whl
	BOXPS_RELEASE=$(RELEASE) $(BIN)/pytest tests/release/check_stored.py $(ARGS)

$(RELEASE_WHEELS): | $(VENV)/.ready
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $@.partial git+file://$(CURDIR)@$(FIRST_RELEASE)
	mv $@.partial $@

# Needs a nightly toolchain and cargo-fuzz. Choose as in: make fuzz FUZZ_TARGETS=csv FUZZ_SECONDS=600
fuzz:
	for target in $(FUZZ_TARGETS); do \
		cargo +nightly fuzz run --codegen-units 4 --target-dir target/fuzz $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -len_control=0 -max_len=1024 $(ARGS) || exit; \
	done

# A wheel, and those of the test tools, to carry to a machine with a GPU. ARGS goes to pip download.
dist: $(VENV)/.ready
	rm -f dist/*.whl
	$(BIN)/maturin build --release --locked --out dist
	$(BIN)/python -m pip download --quiet --only-binary :all: --dest dist --group gpu-carried $(ARGS)

# Needs a real GPU and `make dist`'s folder, but neither Rust nor a network.
test-gpu:
	$(PYTHON) tools/test_gpu.py $(ARGS)

kernels: install
	$(BIN)/python tools/kernels.py

lint-rust: $(VENV)/.ready
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets --all-features -- -D warnings
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings

lint: install lint-rust
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml boxps._core
	$(BIN)/python tools/kernels.py --check
	$(BIN)/python tools/api_reference.py --check

format: install
	cargo fmt
	cargo fmt --manifest-path fuzz/Cargo.toml
	$(BIN)/clang-format -i $(CXX_SOURCES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/python tools/api_reference.py

bench:
	cargo bench --locked --features bench

# Pass options as in: make bench-peers ARGS="zipf16 load --rounds 9"
bench-peers: install
	$(BIN)/python benches/peers/run.py $(ARGS)

# Needs Linux, about 25 GB of disk and 12 GB of memory. Choose models as in: make bench-scale ARGS=fm
bench-scale: install
	$(BIN)/python benches/scale.py $(ARGS)

# Needs Linux, and about 5 GB of disk. Pass options as in: make bench-storage ARGS="tier --folder /ssd"
bench-storage: install
	$(BIN)/python benches/storage.py $(ARGS)

# Needs about 8 GB of disk. Pass options as in: make bench-saves ARGS="fm pulls --rounds 5"
bench-saves: install
	$(BIN)/python benches/saves.py $(ARGS)

# Needs Linux, and about 3 GB of disk.
bench-tables: install
	$(BIN)/python benches/tables.py $(ARGS)

# Needs public data, as in: make bench-precision ARGS="--criteo day.tsv --frappe frappe/"
bench-precision: install
	$(BIN)/python benches/precision.py $(ARGS)

# Needs public data, as in: make bench-accuracy ARGS="--frappe frappe/ --census census/"
bench-accuracy: install
	$(BIN)/python -m pip install --quiet --group accuracy
	$(BIN)/python benches/accuracy.py $(ARGS)

# Needs redis-server on the PATH.
bench-serving: install
	$(BIN)/python benches/serving.py $(ARGS)

# Needs Linux, wrk and redis-server. Pass options as in: make bench-ranking ARGS="fm --release old/"
bench-ranking: install
	$(BIN)/python -m pip install --quiet --group ranking
	$(BIN)/python benches/ranking.py $(ARGS)

# Needs Linux, two cores and about 5 GB of memory.
bench-ranks: install
	$(BIN)/python benches/ranks.py $(ARGS)
