import functools
import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# Before JAX starts; subprocesses inherit it. Tiny models spend their time compiling, not running.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(200_000)  # Tracing makes millions of objects, and little garbage.


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder():
    """Each worker has a fresh cache, but for the CPU kernels, which take long to build."""
    kernels = Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "kernels").resolve()
    kernels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "kernels").symlink_to(kernels)
        patch.setenv("DDTREE_CACHE", folder)
        yield


@pytest.fixture(autouse=True, scope="session")
def _pools_of_one_size():
    """A tiny model always gets the KV cache of a batch of 16, so its engines share programs."""
    from ddtree_jax.engine.pages import PoolLayout

    def filling(self, limit, texts, longest, context, usual=PoolLayout.filling):
        is_tiny = self.bytes_for(context) < 2**24
        return usual(self, limit, texts, max(longest, 50 * is_tiny), context)

    with mock.patch.object(PoolLayout, "filling", filling):
        yield


def _make_room():
    """Each compiled program maps some memory, and Linux aborts a process at 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    _make_room()


@pytest.fixture
def optimised(monkeypatch):
    """Compiles an engine's programs with XLA's optimiser on, which can change their rounding."""
    import jax

    from ddtree_jax.decode import executables

    usual = jax.stages.Lowered.compile

    def compile(lowered, options=None):
        return usual(lowered, (options or {}) | {"xla_backend_optimization_level": 3})

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    monkeypatch.setattr(
        executables, "_compiled", functools.cache(executables._compiled.__wrapped__)
    )
    monkeypatch.setattr(executables, "_is_on", False)


@functools.cache
def _hub_failure():
    """Asked of the client itself, so that no fault of ours can make a test skip."""
    import huggingface_hub

    from ddtree_jax.targets.loading import DEFAULT_TARGET

    try:
        huggingface_hub.hf_hub_download(DEFAULT_TARGET, "config.json")
    except Exception as error:
        return f"the hub cannot give config.json: {error}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive"):
        _make_room()
    if item.get_closest_marker("hub") and _hub_failure():
        pytest.skip(_hub_failure())
