import os
import tempfile
from pathlib import Path

import pytest

# Before JAX starts; subprocesses inherit it. Tiny models spend their time compiling, not running.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDTREE_CACHE", folder)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub"):
        from ddtree_jax import InputError
        from ddtree_jax.models.checkpoint import SETTINGS_FILES, WEIGHT_FILES, locate
        from ddtree_jax.models.loading import DEFAULT_TARGET

        try:
            locate(DEFAULT_TARGET, SETTINGS_FILES + WEIGHT_FILES)
        except InputError as error:
            pytest.skip(f"the hub cannot be reached: {error}")
