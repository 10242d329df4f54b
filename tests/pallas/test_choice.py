"""Choosing an implementation. A made-up card and a scripted trial process stand in for a GPU."""

import json
import sys

import jax
import jax.numpy as jnp
import pytest

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError
from ddtree_jax.ops.attention import choice, entry, measure, prefill
from ddtree_jax.ops.attention.reference import xla_attention
from ddtree_jax.pallas import resolve_implementation, tree_attention
from ddtree_jax.pallas.cards import B200, H100, RTX_PRO_6000
from ddtree_jax.pallas.tiling import Sizes, choose_tiling
from tests.pallas.conditions import needs_kernels, needs_no_gpu
from tests.pallas.problems import assert_solves, make_problem

GOOD = {"error": 0.004, "seconds": 1.0, "xla_seconds": 3.0}
TINY = Sizes(2, 2, 1, 3, 64, 64)


def resolve(name="auto", head_size=128, dtype="bfloat16"):
    return resolve_implementation(name, heads=[(32, 8, head_size)], nodes=65, dtype=dtype)


def forget():
    """As a new process would."""
    for cached in (choice._remembered_trial, choice._say_once, entry._announce_interpreter):
        cached.cache_clear()


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    monkeypatch.setenv("DDTREE_CACHE", str(tmp_path))

    def on(card, trial=GOOD):
        script = trial if isinstance(trial, str) else f"print({json.dumps(trial)!r})"
        monkeypatch.setattr(entry, "current_card", lambda: card)
        monkeypatch.setattr(choice, "_TRIAL_COMMAND", [sys.executable, "-S", "-c", script])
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


@pytest.mark.parametrize("name", ["sm110", "prefill"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(InputError, match="unknown attention"):
        resolve(name)


@needs_kernels
def test_a_kernel_refuses_operands_that_it_cannot_take():
    query, own, context, mask = make_problem(TINY, "float16", 9)
    with pytest.raises(InputError, match="one block"):
        tree_attention(query.repeat(2, axis=2), own, context, mask, implementation="sm120")
    with pytest.raises(InputError, match="one type"):
        tree_attention(query.astype(jnp.bfloat16), own, context, mask, implementation="sm120")


@pytest.mark.parametrize(("kernel", "card"), [("sm100", B200), ("sm120", RTX_PRO_6000)])
def test_the_trial_meets_every_tiling_that_decoding_can(kernel, card):
    heads = [(28, 4, 128), (16, 16, 64)]

    def tilings(shapes):
        return {choose_tiling(kernel, shape, card)._replace(splits=1) for shape in shapes}

    met = [Sizes(1, q, kv, nodes, 512, size) for q, kv, size in heads for nodes in range(1, 300)]
    assert tilings(met) == tilings(choice._trial_shapes(heads, 16))


@needs_kernels
@pytest.mark.parametrize("forgets_own", [False, True])
def test_the_trial_times_only_a_right_answer(monkeypatch, forgets_own):
    from ddtree_jax.ops.attention import trial

    def stand_in(query, own, context, mask, kernel):
        return xla_attention(query, own, context, mask.replace(bits=mask.bits * (not forgets_own)))

    monkeypatch.setattr(trial, "run_kernel", jax.jit(stand_in, static_argnames="kernel"))
    monkeypatch.setattr(measure, "_MOST_LAYERS", 2)
    result = trial.try_kernel("sm120", [TINY], "bfloat16")
    assert (result["error"] > measure.MOST_ERROR) == forgets_own
    assert ("seconds" in result) != forgets_own


@needs_no_gpu
def test_prefill_says_so_when_cudnn_refuses(monkeypatch, caplog):
    monkeypatch.setattr(prefill, "current_card", lambda: H100)
    assert_solves(jax.jit(prefill.prefill_attention), make_problem(TINY, "float16", (9, 0)))
    assert "prefill uses XLA" in caplog.text
