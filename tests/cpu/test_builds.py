"""Building the kernels, and their tests again for other compilers and instruction sets."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from ddtree_jax.cpu import library
from tests.pallas.conditions import needs_cpu_kernels

pytestmark = needs_cpu_kernels

HERE = Path(__file__).parent
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")


@pytest.mark.parametrize(
    ("compiler", "warns"), [("", False), ("no-such-compiler", True), ("c++ -no-such-flag", True)]
)
def test_without_a_compiler_the_kernels_are_off(compiler, warns, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert library.loaded.__wrapped__() is None
    assert ("no-such" in caplog.text) == warns


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[: len(code) // 2], lambda code: bytes(len(code)), lambda code: b""],
    ids=["cut short", "zeroed", "empty"],
)
def test_a_damaged_library_is_built_again(damage, tmp_path, monkeypatch, caplog):
    (tmp_path / "kernels.cc").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    monkeypatch.setenv("DDTREE_CACHE", str(tmp_path))
    path = library._built(["c++", "-fPIC"])
    assert library._built(["c++", "-fPIC"]) == path
    assert not caplog.records
    path.write_bytes(damage(path.read_bytes()))
    assert ctypes.CDLL(str(library._built(["c++", "-fPIC"]))).answer() == 42
    assert ["damaged" in line for line in caplog.messages] == [True]


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")


def assert_the_arithmetic_passes(**variables):
    chosen = "(precision or other_tokens or same_bits or right or without_the_kernels) and not XLA"
    command = [sys.executable, "-m", "pytest", "-q", HERE, "-k", f"{chosen} and not test_models"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@on_x86
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("c++ -mno-amx-bf16", id="AVX-512 with VNNI and BF16"),
        pytest.param("c++ -mno-avx512vnni -mno-avx512bf16", id="AVX-512F"),
        pytest.param("c++ -mno-avx512f", id="AVX-VNNI"),
        pytest.param("c++ -mno-avx512f -mno-avxvnni", id="AVX2"),
        pytest.param("c++ -march=x86-64", id="portable"),
        pytest.param("clang++", id="Clang"),
    ],
)
def test_other_builds(compiler):
    """Each only takes instructions away, so on an older processor some are the same."""
    require(compiler.split()[0])
    assert_the_arithmetic_passes(CXX=compiler)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("aarch64-linux-gnu-g++ -march=armv8.2-a+dotprod", id="dot products"),
        pytest.param("aarch64-linux-gnu-g++ -march=armv8-a", id="portable"),
        pytest.param("clang++ --target=aarch64-linux-gnu -march=armv8.2-a+dotprod", id="Clang"),
    ],
)
def test_arm_in_an_emulator(compiler, tmp_path):
    """Debian's packages are `g++-aarch64-linux-gnu`, `qemu-user` and `clang`."""
    require(compiler.split()[0], "aarch64-linux-gnu-g++", "qemu-aarch64")
    program, folders = tmp_path / "one_call", ["-I", jax.ffi.include_dir(), "-I", library._FOLDER]
    build = [*compiler.split(), *library._FLAGS, *folders, "-static", HERE / "one_call.cc"]
    subprocess.run([*build, "-o", program], check=True)
    assert_the_arithmetic_passes(ONE_CALL=f"qemu-aarch64 {program}")
