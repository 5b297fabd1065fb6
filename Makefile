# Each target sets up its own environment. PYTHON picks the interpreter, VENV the directory, and
# PINS adds requirements, as in: make test PYTHON=python3.15 VENV=.venv-3.15 PINS='scipy==1.18.*'
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin

# Compiling every installed module would take most of the set-up, so each is compiled on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-browser test-gpu test-upstream test-imports lint bench
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist worksteal

# The Explorer, driven in the chromium on PATH.
test-browser: $(VENV)/.has-browser
	$(BIN)/pytest -q tests/explorer/browser

# On the GPU if there is one, and otherwise under Triton's interpreter.
test-gpu: $(VENV)/.has-gpu-test
	$(BIN)/pytest -q -n 2 --dist worksteal tests/backends/gpu

# scikit-learn's own SVM and logistic tests, as installed, with our estimators in place of its own.
test-upstream: $(VENV)/.has-test
	PYTHONPATH=tests/upstream $(BIN)/pytest -q -n 2 -c /dev/null -p substitute_estimators -p no:cacheprovider --pyargs \
		sklearn.svm.tests sklearn.linear_model.tests.test_logistic

# GPU images carry Python 3.12, below requires-python, so only the dependencies are installed.
test-imports: $(BIN)/python
	$(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python \
		numba psutil scikit-learn 'dask[complete]' optax 'torch==2.11.*' 'triton==3.6.*'
	PYTHONPATH=src $(BIN)/python .ci/import-check

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/kernel.py --unseen
	$(BIN)/python benchmarks/latency.py
	$(BIN)/python benchmarks/linear.py
	$(BIN)/python benchmarks/kernel_shapes.py
	$(BIN)/python benchmarks/linear_shapes.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/dask_kernel.py
	$(BIN)/python benchmarks/dask_linear.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/reading.py
	$(BIN)/python benchmarks/workbench.py
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/descent.py
	$(BIN)/python benchmarks/plots.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

REQUIREMENTS = -e '.$(if $(filter core,$*),,[$*])' $(foreach pin,$(PINS),'$(pin)')
PIP := $(BIN)/python -m pip install --quiet --no-compile

# uv saves most of a minute, but it does not read pip's settings, such as a private index.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python $(REQUIREMENTS) || $(PIP) $(REQUIREMENTS)
	touch $@
