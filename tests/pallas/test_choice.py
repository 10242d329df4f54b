"""Choosing an implementation. A made-up GPU and a scripted self-test process stand in for a GPU."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError
from ddtree_jax.layers.attention import attention_heads
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops import self_tests
from ddtree_jax.ops.attention import cudnn, entry
from ddtree_jax.ops.mesh import make_mesh
from ddtree_jax.pallas import resolve_implementation, tree_attention
from ddtree_jax.pallas.gpus import B200, H100, RTX_PRO_6000
from ddtree_jax.pallas.tiling import Sizes
from ddtree_jax.targets.registry import declare_target
from tests.pallas.conditions import needs_kernels, needs_no_gpu
from tests.pallas.problems import assert_solves, make_problem

GOOD = {"error": 0.004, "repeatable": True, "seconds": 1.0, "xla_seconds": 3.0}
TINY = Sizes(2, 2, 1, 3, 64, 64)


def resolve(name="auto", head_size=128, dtype="bfloat16"):
    return resolve_implementation(name, heads=[(32, 8, head_size)], nodes=65, dtype=dtype)


def forget():
    """As a new process would."""
    self_tests._results.clear()
    self_tests.say_once.cache_clear()


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    monkeypatch.setenv("DDTREE_CACHE", str(tmp_path))

    def on(gpu, self_test=GOOD):
        script = self_test if isinstance(self_test, str) else f"print({json.dumps(self_test)!r})"
        monkeypatch.setattr(entry, "current_gpu", lambda: gpu)
        monkeypatch.setattr(self_tests, "_COMMAND", [sys.executable, "-S", "-c", script])
        forget()

    return on


def test_with_no_gpu_and_no_compiler_auto_is_xla_and_says_nothing(pretend, caplog, monkeypatch):
    pretend(None)
    monkeypatch.setattr(library, "is_ready", lambda: False)
    assert (resolve(), caplog.text) == ("xla", "")


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(InputError, match=r"needs jax 0\.11\.2"):
        resolve("sm120")


@pytest.mark.parametrize("name", ["sm110", "cudnn"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(InputError, match="unknown attention"):
        resolve(name)


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan")])
def test_a_scale_must_be_positive(scale):
    with pytest.raises(InputError, match="scale of attention"):
        tree_attention(*make_problem(TINY, "float32", 9), scale=scale)


@needs_kernels
def test_a_kernel_refuses_operands_that_it_cannot_take():
    query, own, context, mask = make_problem(TINY, "float16", 9)
    with pytest.raises(InputError, match="one block"):
        tree_attention(query.repeat(2, axis=2), own, context, mask, implementation="sm120")
    with pytest.raises(InputError, match="one type"):
        tree_attention(query.astype(jnp.bfloat16), own, context, mask, implementation="sm120")


@needs_kernels
@pytest.mark.parametrize(
    ("gpu", "kernel"), [(H100, "sm90"), (B200, "sm100"), (RTX_PRO_6000, "sm120")]
)
def test_a_gpu_gets_its_own_kernel_after_one_self_test(pretend, gpu, kernel):
    pretend(gpu)
    assert resolve() == kernel
    pretend(gpu, "raise SystemExit(1)")
    assert resolve() == kernel


@needs_kernels
@pytest.mark.parametrize(
    ("self_test", "fault"),
    [
        (GOOD | {"error": 0.2}, "wrong answer"),
        (GOOD | {"repeatable": False}, "different results"),
        (GOOD | {"seconds": 6.0}, "2.00 times as long"),
        ("raise SystemExit(3)", "status 3"),
    ],
)
def test_a_kernel_that_fails_its_self_test_is_passed_over_with_the_reason(
    pretend, caplog, self_test, fault
):
    pretend(RTX_PRO_6000, self_test)
    assert (resolve(), resolve()) == ("xla", "xla")
    assert caplog.text.count(fault) == 1


@needs_kernels
@pytest.mark.parametrize(("family", "width"), [("deepseek_v3", 576), ("gemma4_unified_text", 512)])
def test_wide_heads_take_sm120_where_it_has_room_and_else_xla(pretend, caplog, family, width):
    target = declare_target({"model_type": family, "num_hidden_layers": 6}, Scope(make_mesh()))
    options = {"heads": attention_heads(target), "nodes": 64, "dtype": "bfloat16"}
    pretend(H100)
    assert resolve_implementation("auto", **options) == "sm120"
    pretend(RTX_PRO_6000)
    assert resolve_implementation("auto", **options) == "xla"
    assert f"not {width}" in caplog.text
    with pytest.raises(InputError, match=f"'sm120' needs heads of at most 256, not {width}"):
        resolve_implementation("sm120", **options)


@needs_kernels
def test_hopper_tries_the_older_instructions_before_xla(pretend):
    pretend(H100, f"import sys; assert 'sm90' not in sys.argv[1]; print({json.dumps(GOOD)!r})")
    assert resolve() == "sm120"


@needs_kernels
@pytest.mark.parametrize(("fast", "error"), [("sm90", 0), ("sm120", 0), ("sm120", 0.5)])
def test_auto_takes_the_fastest_kernel_that_is_right(pretend, fast, error):
    """Both kernels beat XLA."""
    quick, slow = json.dumps(GOOD | {"error": error}), json.dumps(GOOD | {"seconds": 2.0})
    pretend(H100, f"import sys; print({quick!r} if {fast!r} in sys.argv[1] else {slow!r})")
    assert resolve() == ("sm90" if error else fast)


@needs_kernels
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("import time; time.sleep(60)", "did not finish"),
        ("import signal; signal.raise_signal(signal.SIGALRM)", "did not finish"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
        ("raise RuntimeError('RESOURCE_EXHAUSTED: while allocating 1GiB')", "RESOURCE_EXHAUSTED"),
        ("raise RuntimeError('CUDA_ERROR_OUT_OF_MEMORY')", "OUT_OF_MEMORY"),
        ("raise RuntimeError('CUBLAS_STATUS_ALLOC_FAILED')", "ALLOC_FAILED"),
        ("raise RuntimeError(\"Unable to initialize backend 'cuda'\")", "Unable to initialize"),
        ("raise MemoryError", "MemoryError"),
    ],
)
def test_a_self_test_that_lacked_time_or_memory_runs_again_in_the_next_process(
    pretend, monkeypatch, caplog, script, reason
):
    pretend(RTX_PRO_6000, script)
    with monkeypatch.context() as patch:
        if "sleep" in script:
            patch.setattr(self_tests, "_SECONDS", 0.1)
        assert (resolve(), resolve()) == ("xla", "xla")
    assert caplog.text.count(reason) == caplog.text.count("checking and timing") == 1
    pretend(RTX_PRO_6000)
    assert resolve() == "sm120"


@needs_kernels
def test_a_kernel_that_faulted_is_not_tried_again(pretend):
    pretend(RTX_PRO_6000, "raise RuntimeError('CUDA_ERROR_ILLEGAL_ADDRESS')")
    assert resolve() == "xla"
    pretend(RTX_PRO_6000)
    assert resolve() == "xla"


TAKES_TURNS = """
import fcntl, json, os, sys, time
from ddtree_jax.ops import self_tests
_, lock, _, (log, seconds) = json.loads(sys.argv[1])
os.environ[self_tests._LOCK] = str(descriptor := os.open(lock, os.O_RDONLY))
fcntl.flock(descriptor, fcntl.LOCK_SH)
def note(word):
    with open(log, "a") as file:
        print(word, file=file)
note("began")
while open(log).read().count("began") < 2:
    time.sleep(0.01)
time.sleep(seconds)
note("compiled")
self_tests.wait_until_alone()
note("timing")
time.sleep(0.1)
note("timed")
print(json.dumps({"error": 0, "repeatable": True}))
"""


def test_self_tests_compile_together_and_are_timed_alone(pretend, monkeypatch, tmp_path):
    pretend(H100)
    monkeypatch.setattr(self_tests, "_COMMAND", [sys.executable, "-c", TAKES_TURNS])
    monkeypatch.setattr(self_tests.os, "cpu_count", lambda: 4)
    log = tmp_path / "log"
    tests = [self_tests.SelfTest("any", "", (str(log), seconds)) for seconds in (0, 0.3)]
    self_tests.run_together(tests, H100)
    assert log.read_text().split() == ["began"] * 2 + ["compiled"] * 2 + ["timing", "timed"] * 2
    assert all(self_tests.passed_result(test, H100) for test in tests)


def test_a_self_test_that_lacked_memory_beside_others_runs_again_alone(pretend, monkeypatch):
    alone = "import json, sys; lock = json.loads(sys.argv[1])[1]"
    pretend(H100, f"{alone}; sys.exit('out of memory') if lock else print({json.dumps(GOOD)!r})")
    monkeypatch.setattr(self_tests.os, "cpu_count", lambda: 4)
    tests = [self_tests.SelfTest("any", "", (number,)) for number in range(2)]
    self_tests.run_together(tests, H100)
    assert all(self_tests.passed_result(test, H100) for test in tests)


@needs_no_gpu
def test_a_self_test_that_lands_on_the_cpu_gives_no_verdict():
    assert self_tests.run(self_tests.SelfTest("any", "builtins:dict", ())).get("transient")


@needs_no_gpu
def test_prefill_says_so_when_cudnn_refuses(monkeypatch, caplog):
    monkeypatch.setattr(cudnn, "current_gpu", lambda: H100)
    assert_solves(jax.jit(cudnn.cudnn_attention), make_problem(TINY, "float16", (9, 0)))
    assert "prefill uses XLA" in caplog.text
