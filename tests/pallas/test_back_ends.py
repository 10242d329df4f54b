"""One suite that every back end inherits, against brute force. Dead slots always hold NaN.

Lengths and trees are traced, so the tests that share a shape share a compilation.
"""

import functools

import jax
import numpy as np
import pytest

from ddtree_jax.ops.attention.cudnn import library_attention
from ddtree_jax.pallas import tree_attention
from ddtree_jax.pallas.gpus import interpreted_gpu
from ddtree_jax.pallas.tiling import Sizes, choose_tiling, tiling_by_position
from ddtree_jax.pallas.worker import call_in_worker
from tests.pallas.conditions import GPU, needs_cpu_kernels, needs_kernel, slow_without_gpu
from tests.pallas.problems import (
    Problem,
    assert_solves,
    brute_force,
    in_pages,
    interpret_watching_for_races,
    make_problem,
)

pytestmark = pytest.mark.slow

WIDEST = "float16" if GPU else "float32"
SMALL_TREE = Sizes(rows=3, heads=3, kv_heads=1, nodes=7, capacity=256, head_size=64)
NARROW_WINDOW = Sizes(rows=1, heads=1, kv_heads=1, nodes=131, capacity=204, head_size=16, window=5)
PLAIN_STEP = Sizes(rows=1, heads=4, kv_heads=2, nodes=1, capacity=1024, head_size=256, window=200)


class Suite:
    def attend(self, *operands):
        raise NotImplementedError

    @pytest.mark.parametrize("ends", [(63, 64, 65), (127, 128, 129), (0, 1, 256)])
    def test_ragged_rows_around_the_edges_of_key_blocks(self, ends):
        assert_solves(self.attend, make_problem(SMALL_TREE, "bfloat16", ends, seed=ends[0]))

    def test_padded_nodes_and_a_row_that_sees_nothing(self):
        problem = make_problem(SMALL_TREE, "bfloat16", (0, 0, 9), live_nodes=(0, 3, 5))
        assert_solves(self.attend, problem)

    def test_ranges_that_start_late(self):
        problem = make_problem(SMALL_TREE, "bfloat16", (70, 200, 90), starts=(65, 128, 90))
        assert_solves(self.attend, problem)

    def test_seven_heads_to_a_group_in_a_large_tile(self):
        shape = Sizes(rows=1, heads=7, kv_heads=1, nodes=35, capacity=384, head_size=128)
        assert_solves(self.attend, make_problem(shape, "float16", 300))

    @pytest.mark.parametrize("two_sided", [False, True])
    def test_a_window_narrower_than_the_tree_is_deep(self, two_sided):
        problem = make_problem(NARROW_WINDOW, WIDEST, 130, two_sided=two_sided)
        assert np.ptp(problem.mask.positions) > NARROW_WINDOW.window
        assert_solves(self.attend, problem)

    @pytest.mark.parametrize("window", [None, 150])
    def test_pages_in_shuffled_order(self, window):
        whole = make_problem(Sizes(3, 4, 2, 7, 512, 64, window), "float16", (20, 256, 455))
        assert_solves(lambda *_: self.attend(*in_pages(whole, 128)), whole)

    @pytest.mark.parametrize("end", [0, 455])
    def test_a_plain_step_with_wide_heads(self, end):
        assert_solves(self.attend, make_problem(PLAIN_STEP, WIDEST, end))

    @slow_without_gpu
    @pytest.mark.parametrize(
        "shape",
        [Sizes(1, 1, 1, 1025, 128, 64), Sizes(1, 2, 1, 9, 131_072, 64, None if GPU else 300)],
        ids=["tree", "context"],
    )
    def test_the_largest(self, shape):
        assert_solves(self.attend, make_problem(shape, "float16", shape.capacity - 3))

    @slow_without_gpu
    @pytest.mark.parametrize("seed", range(6))
    def test_random_shapes(self, seed):
        rng = np.random.default_rng(seed)
        group, nodes, capacity = (int(rng.integers(1, most)) for most in (9, 80, 600))
        head_size, window = (64, 128, 256, 80)[seed % 4], (None, 33, 150)[seed % 3]
        shape = Sizes(2, 2 * group, 2, nodes, capacity, head_size, window)
        ends = rng.integers(capacity + 1, size=2)
        problem = make_problem(shape, "bfloat16", ends, starts=ends // 5, seed=seed)
        assert_solves(self.attend, problem)


class WideSuite(Suite):
    """For those that take all of the entry's arguments."""

    @pytest.mark.parametrize(
        ("head_size", "value_size"), [(192, 128), pytest.param(32, 80, marks=slow_without_gpu)]
    )
    def test_a_scale_sinks_and_values_of_their_own_width(self, head_size, value_size):
        shape = Sizes(2, 4, 2, 3, 64, head_size, window=40, value_size=value_size)
        sinks = np.array([-30, 0, 2, 5], np.float32)
        problem = make_problem(shape, "float16", (50, 0), live_nodes=(3, 2))
        assert_solves(self.attend, problem, scale=0.1, sinks=sinks)


class KernelSuite(WideSuite):
    def attend(self, query, own, context, mask, scale=None, sinks=None):
        if GPU:
            options = {"implementation": self.kernel, "scale": scale, "sinks": sinks}
            return tree_attention(query, own, context, mask, **options)
        shape = Sizes.of(query, context, mask)
        gpu = interpreted_gpu(self.kernel)._replace(multiprocessors=4)  # So that keys are split.
        tiling = choose_tiling(self.kernel, shape, gpu)
        if mask.depth is not None or mask.is_chain:
            tiling = tiling_by_position(self.kernel, shape, gpu, mask.is_chain)
        operands = (query, own, context, mask, sinks)
        return call_in_worker(interpret_watching_for_races, self.kernel, tiling, operands, scale)

    def test_scores_that_keep_rising_far_above_the_first_peak(self):
        """Random scores never move a peak after the first block, and so decay nothing."""
        # So many rows that each one's keys stay in one split.
        shape = Sizes(GPU.multiprocessors if GPU else 4, 1, 1, 2, 384, 64)
        problem = make_problem(shape, "float16", 380)
        problem.query[..., 0], problem.context.keys[..., 0] = 8, np.arange(384) / 16
        assert_solves(self.attend, problem)

    @pytest.mark.parametrize("window", [None, pytest.param(40, marks=slow_without_gpu)])
    def test_a_node_has_the_bits_of_a_plain_step_in_another_batch(self, window):
        """The path crosses the edge of a page and of a key block. Float32 would show any change."""
        from ddtree_jax.ops.attention import kernel_check  # An old jax cannot import it.

        tree = make_problem(Sizes(1, 2, 1, 12, 512, 64, window), WIDEST, 381)
        tree = tree._replace(mask=tree.mask.replace(depth=11))
        nodes = [0, int(tree.mask.positions.argmax())]
        steps = Problem(*kernel_check.as_plain_steps(tree, nodes))
        if not GPU:  # The interpreter's matmul rounds differently in different rows of its tile.
            query, own = jax.tree.map(lambda x: x.repeat(12, axis=3), steps[:2])
            bits = np.broadcast_to(1 << np.arange(12, dtype=np.uint32)[:, None], (2, 1, 12, 1))
            copies = steps.mask.replace(positions=steps.mask.positions.repeat(12, 2), bits=bits)
            steps = Problem(query, own, steps.context, copies)
        together, apart = (np.asarray(self.attend(*in_pages(x, 128))) for x in (tree, steps))
        assert tree.mask.positions.max() > 384
        assert_solves(lambda *_: together, tree)
        np.testing.assert_array_equal(
            together[0, :, 0, nodes], apart[[0, 1], :, 0, 0 if GPU else nodes]
        )

    @slow_without_gpu
    def test_trees_in_the_order_by_position_after_short_contexts(self):
        problem = make_problem(SMALL_TREE, "bfloat16", (0, 30, 140), live_nodes=(7, 0, 5))
        assert_solves(self.attend, problem._replace(mask=problem.mask.replace(depth=6)))

    def test_a_prompt_has_the_same_bits_however_it_is_cut_into_chunks(self):
        from ddtree_jax.ops.attention import kernel_check  # An old jax cannot import it.

        cut = 128 if self.kernel == "sm100" else 64  # so that a node keeps its row of the tile
        whole, end = make_problem(Sizes(1, 1, 1, cut + 10, 256, 64), WIDEST, 67), 67 + cut
        whole = Problem(*jax.tree.map(np.asarray, kernel_check.as_chain(whole)))
        context = jax.tree.map(np.copy, whole.context)
        context.keys[:, :, 67:end], context.values[:, :, 67:end] = (
            x[:, :, 0, :cut] for x in (whole.own.keys, whole.own.values)
        )
        query, own = jax.tree.map(lambda x: x[:, :, :, cut:], (whole.query, whole.own))
        shorter = make_problem(Sizes(1, 1, 1, 10, 256, 64), WIDEST, end).mask
        rest = kernel_check.as_chain((query, own, context, shorter))
        found = np.asarray(self.attend(*whole))
        assert_solves(lambda *_: found, whole)
        np.testing.assert_array_equal(found[:, :, :, cut:], self.attend(*rest))

    def test_blocks_behind_the_window_are_not_read(self):
        problem = make_problem(PLAIN_STEP, WIDEST, 512 + 199)
        problem.context.values[:, :, :512] = np.nan  # Live, so the kernel would not zero them.
        assert_solves(self.attend, problem)

    def test_each_device_attends_for_its_own_heads(self):
        if jax.device_count() < 2:
            pytest.skip("needs two devices")
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("data", "model"))
        attend = jax.jit(functools.partial(tree_attention, implementation=self.kernel, mesh=mesh))
        problem = make_problem(Sizes(1, 4, 2, 3, 32, 64), "float16", 20)
        output = attend(*problem)
        assert output.addressable_shards[0].data.shape[1] == 2
        np.testing.assert_allclose(np.asarray(output, float), brute_force(problem), atol=3e-3)


class TestXla(WideSuite):
    attend = staticmethod(jax.jit(tree_attention, static_argnames="scale"))


class TestPrefill(Suite):
    """On a GPU, what prefill really uses. Elsewhere, what it hands to cuDNN goes to XLA."""

    @staticmethod
    @jax.jit
    def attend(query, own, context, mask):
        if GPU:
            return tree_attention(query, own, context, mask, implementation="cudnn")
        # On a CPU, older versions of `jax.nn.dot_product_attention` refuse float16.
        wide = jax.tree.map(lambda x: x.astype("float32"), (query, own, context))
        return library_attention(*wide, mask, library="xla").astype(query.dtype)


@needs_cpu_kernels
class TestCpu(Suite):
    @staticmethod
    @jax.jit
    def attend(query, own, context, mask):
        wide = jax.tree.map(lambda x: x.astype("float32"), (query, own, context))
        return tree_attention(*wide, mask, implementation="cpu").astype(query.dtype)


@needs_kernel("sm90")
class TestSm90(KernelSuite):
    kernel = "sm90"


@needs_kernel("sm100")
class TestSm100(KernelSuite):
    kernel = "sm100"


@needs_kernel("sm120")
class TestSm120(KernelSuite):
    kernel = "sm120"

    @pytest.mark.skipif(GPU and GPU.major == 12, reason="its shared memory is too small")
    @pytest.mark.parametrize("head_size", [pytest.param(512, marks=slow_without_gpu), 576])
    def test_heads_whose_values_are_cut_into_slices(self, head_size):
        problem = make_problem(Sizes(1, 2, 1, 3, 128, head_size), "float16", 70)
        assert_solves(self.attend, problem)


@needs_kernel("sm120")
def test_the_size_of_key_blocks_hardly_changes_an_output():
    """Only the order of float32 sums differs. With fractional peaks, a tenth of outputs do."""
    from ddtree_jax.pallas.launch import run_kernel

    shape = Sizes(1, 4, 1, 8, 192, 64)
    problem = make_problem(shape, "bfloat16", 190)
    tiling = choose_tiling("sm120", shape, interpreted_gpu("sm120"))
    small, large = (
        np.asarray(run_kernel(*problem, kernel="sm120", tiling=tiling._replace(keys=keys)))
        for keys in (32, 64)
    )
    assert (small == large).mean() > 0.99
