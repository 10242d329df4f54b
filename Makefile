# Each target first makes the environment that it needs. The checks have their own, because the
# compiler plugin that they install makes JAX look for a GPU.
PYTHON ?= $(firstword $(foreach name,python3.12 python3.13 python3,$(shell $(name) -c '' 2>/dev/null && echo $(name))))
DEV := .venv-dev/bin
TESTS ?= not slow and not exhaustive
PYTEST := $(DEV)/python -m pytest -n 2 --dist loadfile
# `make gpu-check` installs nothing: it takes the project's environment if there is one.
# GPU_FLAGS are passed on to it, as in `make gpu-check GPU_FLAGS='--only round'`.
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)

.PHONY: demo test test-slow test-exhaustive test-oldest-jax test-wheel test-floors lint gpu-check

demo: .venv/installed
	.venv/bin/python eval/demo.py

test: .venv-dev/installed
	$(PYTEST) -m '$(TESTS)'

test-slow: .venv-dev/installed
	$(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: .venv-dev/installed
	$(PYTEST) -m exhaustive

# The kernels, on the oldest jax that they support.
test-oldest-jax: .venv-dev/installed .venv-dev/oldest
	JAX_PLATFORMS=cpu PYTHONPATH=.venv-dev/oldest $(DEV)/python -m pytest --noconftest \
		tests/pallas/test_compile.py tests/pallas/test_back_ends.py \
		-k 'test_compile or ((TestSm or TestCpu) and ragged)' \
		-m 'not exhaustive'

test-wheel:
	.ci/check-wheel $(PYTHON)

# Every dependency at the oldest version that pyproject.toml allows, on the oldest Python.
test-floors: .venv-floors/installed
	PIP_CONSTRAINT=$(CURDIR)/.venv-floors/floors.txt .ci/check-wheel python3.11
	.venv-floors/bin/python -m pytest -n 2 --dist loadfile -m 'not exhaustive'

lint: .venv-dev/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

gpu-check:
	$(GPU_PYTHON) -m eval.gpu.check $(GPU_FLAGS)

.venv/installed: PACKAGES = --constraint constraints.txt --editable .
# The tests read the published chat templates that trl has collected, and never import it.
.venv-dev/installed: DATA_PACKAGES = trl==1.21.0
.venv-dev/installed: PACKAGES = --constraint constraints.txt --editable '.[dev,kernels]'
.venv-floors/installed: PACKAGES = --constraint .venv-floors/floors.txt --editable '.[dev,wandb]'
.venv-floors/installed: .venv-floors/floors.txt

.venv-floors/floors.txt: pyproject.toml
	python3.11 -m venv $(@D)
	grep -oE '[a-z0-9-]+>=[0-9.]+' $< | sed 's/>=/==/' >$@

# These go in front of the environment's own.
.venv-dev/oldest: Makefile | .venv-dev/installed
	$(DEV)/python -m pip install --progress-bar off --no-compile --no-deps --upgrade --target $@ \
		$(addsuffix ==0.11.2,jax jaxlib jax-cuda13-plugin jax-cuda13-pjrt)
	touch $@

%/installed: pyproject.toml constraints.txt Makefile
	test -x $*/bin/python || $(PYTHON) -m venv $*
	$*/bin/python -m pip install --progress-bar off --no-compile $(PACKAGES)
	$(if $(DATA_PACKAGES),$*/bin/python -m pip install --no-compile --no-deps $(DATA_PACKAGES))
	touch $@
