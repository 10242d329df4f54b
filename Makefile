# Each target first makes the environment that it needs. The checks have their own, because the
# compiler plugin that they install makes JAX look for a GPU.
PYTHON ?= $(firstword $(foreach name,python3.12 python3.13 python3,$(shell $(name) -c '' 2>/dev/null && echo $(name))))
DEV := .venv-dev/bin
PYTEST := $(DEV)/python -m pytest -n 2 --dist loadfile
# `make gpu-check` installs nothing: it takes the project's environment if there is one.
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)

.PHONY: demo test test-slow test-exhaustive test-oldest-jax test-wheel lint gpu-check

demo: .venv/installed
	.venv/bin/python eval/demo.py

test: .venv-dev/installed
	$(PYTEST) -m 'not slow and not exhaustive'

test-slow: .venv-dev/installed
	$(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: .venv-dev/installed
	$(PYTEST) -m exhaustive

# The kernels, on the oldest jax that they support.
test-oldest-jax: .venv-oldest/installed
	JAX_PLATFORMS=cpu .venv-oldest/bin/python -m pytest --noconftest tests/pallas/test_compile.py \
		tests/pallas/test_back_ends.py -k 'test_compile or ((TestSm or TestCpu) and ragged)' \
		-m 'not exhaustive'

test-wheel:
	.ci/check-wheel $(PYTHON)

lint: .venv-dev/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

gpu-check:
	$(GPU_PYTHON) eval/gpu_check.py

.venv/installed: PACKAGES = --constraint constraints.txt --editable .
.venv-dev/installed: PACKAGES = --constraint constraints.txt --editable '.[dev,kernels]'
.venv-oldest/installed: PACKAGES = --editable '.[kernels]' pytest \
	jax==0.11.2 jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2

%/installed: pyproject.toml constraints.txt
	test -x $*/bin/python || $(PYTHON) -m venv $*
	$*/bin/python -m pip install --progress-bar off --no-compile $(PACKAGES)
	touch $@
