PYTHON ?= python3
BIN := .venv/bin
MARKS := not exhaustive
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
# Otherwise each of the tests' processes compiles the code again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-fast pytest-fast lint docs tools cluster-tools test-tools images pytest generate bench rehearse release gpu-wheels gpu-check clean

setup: .venv/installed

.venv/installed: pyproject.toml requirements/dev.txt requirements/install-torch
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: set PYTHON." * (sys.version_info < (3, 11)) or 0)'
	@echo "Installing CPU torch into .venv (about a minute)"
	@[ -x $(BIN)/python ] || $(PYTHON) -m venv .venv
	@dev/progress requirements/install-torch $(BIN)/python cpu
	@echo "Installing the other pinned dependencies (about a minute)"
	@dev/progress $(BIN)/pip install --quiet --no-deps -r requirements/dev.txt -e .
	@$(BIN)/pip check
	@touch $@

# KEEP=1 leaves the cluster running.
demo: setup
	@dev/demo $(if $(filter-out 0,$(KEEP)),--keep)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into out/site. A broken link or anchor fails the build.
docs: setup
	$(BIN)/mkdocs build --strict

tools: test-tools images

# Status 69: no cluster can run here, and its tests will say so.
cluster-tools:
	dev/cluster install || [ $$? = 69 ]

# After the cluster's, since only one apt can run at a time.
test-tools: cluster-tools
	dev/test-tools

images: cluster-tools
	if dev/cluster install 2>/dev/null; then dev/images unpack; fi

# Two processes wait for the images and run a cluster each. The third starts on the other tests at once.
pytest: setup test-tools
	$(PYTEST) -n 3 -m "$(MARKS)" --durations 10 --junitxml out/durations.xml

test:
	$(MAKE) --jobs 4 images lint docs pytest

# Before a release, and after a change of torch, diffusers or transformers.
test-all:
	$(MAKE) test MARKS=

pytest-fast: setup
	$(PYTEST) -q -n 2 --ignore tests/cluster -m "$(MARKS) and not slow and not download"

# To run after each edit. It needs no cluster, container image or download.
test-fast: setup
	$(MAKE) --jobs 2 lint pytest-fast

generate: setup
	$(BIN)/python -m dev.generate
	$(BIN)/pytest -q tests/worker/rank/test_zoo.py tests/test_modular_zoo.py -k "streamed_family or manual" --write-model-table

bench: setup
	$(BIN)/python -m benchmarks.run

rehearse: setup
	$(BIN)/python -m benchmarks.rehearsal $(ARGS)

# REGISTRY is HOST/PATH. dev/release lists the other settings.
release:
	@PYTHON=$(PYTHON) dev/release

# GPU_PYTHON is the GPU machine's Python version, such as 3.12. PACKAGES names any more that it lacks.
gpu-wheels:
	@requirements/gpu-wheels $(PYTHON) "$(GPU_PYTHON)" $(PACKAGES)

# Installs nothing: PYTHON must have a GPU build of torch, and what gpu-wheels does not bring.
gpu-check:
	@dev/gpu-check $(PYTHON) $(ARGS)

clean:
	dev/cluster down
	rm -rf .venv .local .wheels out
