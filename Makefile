# Everything Python lives in .venv, which the first target that needs it creates.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# cargo and CMake schedule their own jobs.
unexport MAKEFLAGS MFLAGS
# Tests start many processes, and each would compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

C_FILES = $(shell git ls-files '*.c' '*.h' '*.cpp' '*.hpp' ':!include/mie_ops.h' ':!tests/abi/baseline')

.PHONY: demo test test-full test-rust test-c test-python test-rust-full test-c-full test-python-full test-ascend test-arm \
	test-avx512 test-install test-vllm test-versions fuzz bench bench-cores bench-ascend bench-vllm figures lint \
	lint-rust lint-sources format header baseline wheel build clean

demo: build
	python examples/demo.py

# Cargo commands name the whole workspace, since a part of it selects other features and compiles the kernels again.
CARGO_TEST = cargo test --locked --workspace
PYTEST = python -m pytest --numprocesses logical --durations 5

test: test-rust test-c test-python

test-full: test test-rust-full test-c-full test-python-full

test-rust:
	$(CARGO_TEST) --lib --test kernels --test refusals

test-rust-full:
	$(CARGO_TEST) --test stress --test launch --test protocol
	$(CARGO_TEST) --doc

test-c: $(VENV)/.ready
	tests/c/run.sh

test-c-full: $(VENV)/.ready
	tests/c/run.sh full

test-python: build
	$(PYTEST) -m "not slow"

test-python-full: build
	$(PYTEST) -m slow --dist loadfile

test-ascend: wheel
	tests/ascend/run.sh $(CURDIR)/dist/mie_ops-*.whl

test-arm:
	tests/isa/arm.sh

test-avx512:
	tests/isa/avx512.sh

test-install: wheel
	tests/install/run.sh $(CURDIR)/dist/mie_ops-*.whl

test-vllm: wheel
	tests/vllm/run.sh dist/mie_ops-*.whl pytest tests/vllm

test-versions: build
	tests/versions/run.sh

fuzz:
	tests/fuzz.sh

bench: build
	python benchmarks/run.py $(NAMES)

bench-cores:
	cargo bench --locked --quiet --package mie-cpu --bench cores

bench-ascend: wheel
	tests/ascend/run.sh $(CURDIR)/dist/mie_ops-*.whl --bench

bench-vllm: wheel
	tests/vllm/run.sh dist/mie_ops-*.whl python benchmarks/serving.py

figures: build
	python benchmarks/figures.py

lint: lint-rust lint-sources

lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

lint-sources: $(VENV)/.ready
	clang-format --dry-run --Werror $(C_FILES)
	ruff check
	ruff format --check
	python -m mypy

format: $(VENV)/.ready
	cargo fmt --all
	clang-format -i $(C_FILES)
	ruff check --fix-only
	ruff format

header:
	MIE_OPS_WRITE_HEADER=1 $(CARGO_TEST) --lib header

baseline: build
	python tests/abi/refresh.py

wheel: $(VENV)/.ready
	rm -f dist/mie_ops-*.whl
	python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist -C build-dir=build/wheel .

build: wheel
	python -m pip install --quiet --force-reinstall --no-deps dist/mie_ops-*.whl

$(VENV)/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --no-compile --group dev
	touch $@

clean:
	rm -rf build dist target
