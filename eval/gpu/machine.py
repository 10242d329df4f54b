"""The stage that says what the card is and how fast it reads; and the one that runs the tests."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from ddtree_jax.ops.attention.measure import median_seconds
from ddtree_jax.pallas.cards import current_card
from eval.gpu.stage import Record, the_card

_MEMORY_CLOCK_KHZ, _MEMORY_BUS_BITS = 36, 37  # Of the driver's CUdevice_attribute.
_TESTS = ["tests/pallas/test_back_ends.py", "tests/pallas/test_decoding.py"]


def _peak_bandwidth() -> float:
    """The first card's, in bytes a second, from what its driver reports."""
    driver, clock, bits = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(clock), _MEMORY_CLOCK_KHZ, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), _MEMORY_BUS_BITS, 0)
    return 2 * clock.value * 1000 * bits.value / 8


def describe(rehearsal: bool) -> Iterator[Record]:
    """`bandwidth` is that of a sum over 2 GiB. Every "time to read" in the report is at it."""
    card = current_card()
    record: Record = {"card": card and card.name, "jax": jax.__version__}
    if not rehearsal:
        with the_card():
            numbers = jax.random.uniform(jax.random.key(0, impl="rbg"), (1 << 15, 1 << 14))
            total = jax.jit(lambda numbers: jnp.sum(numbers, axis=1))
            seconds = median_seconds(lambda: total(numbers), jax.block_until_ready)
        record |= {"bandwidth": numbers.nbytes / seconds, "peak_bandwidth": _peak_bandwidth()}
    yield record


def run_tests(rehearsal: bool) -> Iterator[Record]:
    if not importlib.util.find_spec("pytest"):
        yield {"summary": "skipped: pytest is not installed"}
        return
    # The suite's conftest.py is for simulated CPU devices.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    command += ["-m", "not hub and not exhaustive", *_TESTS]
    if rehearsal:
        command += ["-k", "TestXla and padded"]
    elif importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, 10))]  # They mostly compile.
    with the_card():
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    yield {"summary": done.stdout.splitlines()[-1], "right": done.returncode == 0}
