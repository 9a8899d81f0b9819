# Every target creates the environment that it needs. Choose another with `make test PYTHON=python3.13 VENV=/some/folder`.
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo install test lint stubs

demo: $(INSTALLED)
	"$(BIN)/nearvote" demo

install: $(INSTALLED)

# The first line compiles the search kernels once, so that the workers don't each do it. They share the cores, so
# the idle threads of OpenMP and BLAS must not spin.
test: $(INSTALLED)
	"$(BIN)/python" -m tests.search.warm
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

stubs: $(INSTALLED)
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Iprotos --python_out=protos --grpc_python_out=protos \
		--mypy_out=protos --mypy_grpc_out=protos protos/nearvote/v1/classifier.proto

$(INSTALLED): pyproject.toml
	test -x "$(BIN)/pip" || "$(PYTHON)" -m venv "$(VENV)"
	"$(BIN)/pip" install --editable '.[dev]'
	touch "$@"
