"""The race detector is only worth running if it notices a missing wait."""

import functools
import inspect
from pathlib import Path

import jax
import pytest

from ddtree_jax.pallas.tiling import Sizes, Tiling
from ddtree_jax.pallas.worker import call_in_worker
from tests.pallas.conditions import needs_kernels, needs_no_gpu, slow_without_gpu
from tests.pallas.problems import assert_solves, interpret_watching_for_races, make_problem

pytestmark = [needs_kernels, needs_no_gpu]

# Every wait, as its file and what it waits for, in the order of tracing.
LOADER = ["pipeline:keys freed", "pipeline:values freed", "pipeline:values landed"]
WAITS = {
    "sm100": [
        *["kernel:queries", "pipeline:first keys", "sm100:scored", "pipeline:keys"],
        *["sm100:added", "pipeline:values", "sm100:last added", *LOADER],
    ],
    "sm90": [
        *["kernel:queries", "pipeline:first keys", "pipeline:first values"],
        *["pipeline:keys", "pipeline:values", *LOADER],
    ],
    "sm120": ["kernel:queries", "pipeline:keys", "pipeline:values", *LOADER],
}
QUICK = {"sm90": [], "sm100": ["sm100:scored", "sm100:added"], "sm120": ["pipeline:values freed"]}


def attend_without(kernel, dropped):
    """Three steps through two stages, the last one ragged. Returns the file of each wait."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from ddtree_jax.pallas import launch

    wait, files = plgpu.barrier_wait, []

    def wait_unless_dropped(barrier):
        if len(files) != dropped:
            wait(barrier)
        files.append(Path(inspect.currentframe().f_back.f_code.co_filename).stem)

    def reading_wgmma(sums, left, right, wgmma=plgpu.wgmma):
        """The race detector does not see the reads of `wgmma`, so these are made beside it."""
        _ = left[...], right.transpose((1, 0))[...]
        plgpu.commit_smem()
        wgmma(sums, left, right)

    tiling = Tiling(128 if kernel == "sm100" else 64, 1, 64, 64, 64, stages=2, splits=1)
    # A function of its own, so that jit neither finds nor keeps a trace.
    afresh = functools.partial(launch.kernel_attention)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plgpu, "barrier_wait", wait_unless_dropped)
        patch.setattr(plgpu, "wgmma", reading_wgmma)
        patch.setattr(launch, "_kernel", jax.jit(afresh, static_argnames=launch._STATIC))
        problem = make_problem(Sizes(1, 1, 1, 3, 128, 64), "float32", 100)
        assert_solves(
            lambda *operands: interpret_watching_for_races(kernel, tiling, operands), problem
        )
    return files


@pytest.mark.parametrize("kernel", WAITS)
def test_the_list_of_waits_is_whole_and_with_all_of_them_there_is_no_race(kernel):
    assert call_in_worker(attend_without, kernel, None) == [w.split(":")[0] for w in WAITS[kernel]]


@pytest.mark.parametrize(
    ("kernel", "wait"),
    [
        pytest.param(kernel, wait, marks=() if wait in QUICK[kernel] else slow_without_gpu)
        for kernel, waits in WAITS.items()
        for wait in waits
    ],
)
def test_a_missing_wait_is_noticed(kernel, wait):
    with pytest.raises(RuntimeError, match=r"RACE DETECTED|(?i:barrier.*phase|phase.*barrier)"):
        call_in_worker(attend_without, kernel, WAITS[kernel].index(wait))
