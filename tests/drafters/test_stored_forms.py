"""A drafter that is trained in one form, stored in another, or run on fewer slots."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.cli import main
from ddtree_jax.drafters.compact import COMPACT_FILE, write_compact
from ddtree_jax.training import Objective, new_drafter
from ddtree_jax.training.step import drafter_inputs, score_batch, with_features
from ddtree_jax.tree import Draft
from tests import cases
from tests.training.test_step import CASE, generated, packed


def test_ubtree_trains_the_scores_that_its_tables_give_in_decoding():
    target, random = cases.pair(CASE)[0], np.random.default_rng(0)
    vocab, document = target.config.vocab_size, generated(1, 9)
    sizes = {"layers": 1, "block_size": 4, "causal": True, "selector_top_k": vocab}
    drafter = new_drafter(target, kind="ubtree", **sizes)
    noisy = jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape), drafter.selector)
    drafter, batch = drafter.replace(selector=noisy), packed([document])

    @jax.jit
    def both(drafter, batch):
        batch, tables = with_features(target, drafter, batch), drafter.for_decoding(target)
        _, cache, anchors = drafter_inputs(target, tables, batch, "float32")
        # A causal block that is cut short changes none of its first slots.
        states = tables.states(target, cache, anchors.replace(slots=2))[:, 0]
        blank = Draft.blank(anchors.root[:, :1], anchors.position[:, 0], 2, None)
        selector = tables.read_out(target, states, blank).selector
        return score_batch(target, drafter, batch, Objective()).label_log_prob[0, 0], selector

    trained, selector = both(drafter, batch)
    path = document.tokens[batch.anchors[0, 0] + 1 :][:2]
    first, second = (np.asarray(selector.tokens[0, n] == path[n]).argmax() for n in range(2))
    decoded = np.asarray(jax.nn.log_softmax(selector.scores[0]))
    np.testing.assert_allclose(trained[:2], [decoded[0, 0, first], decoded[1, first, second]], 1e-4)
    assert abs(decoded[1, first, second] - decoded[1, first - 1, second]) > 0.01


def test_a_compact_drafter_loads_and_exports_within_its_rounding(tmp_path):
    target, drafter = cases.pair("dflash2")
    folder, exported = tmp_path / "compact", tmp_path / "exported"
    tensors = {name: np.array(x) for name, x in drafter.tensors().items()}
    tensors["fc.weight"][:, ::2] /= 1000
    tensors["fc.weight"][3] = 0
    write_compact(folder / COMPACT_FILE, tensors)
    shutil.copy(cases.FIXTURES / "dflash2/drafter/config.json", folder)

    loaded = dd.load_drafter(folder, target).tensors()
    for name, wanted in tensors.items():
        assert (np.abs(loaded[name] - wanted) <= 0.025 * np.abs(wanted).max(0)).all(), name
    assert main(["export", str(folder), "--output", str(exported)]) == 0
    assert safetensors.numpy.load_file(exported / "model.safetensors").keys() == tensors.keys()
    assert (
        dd.load_drafter(exported, target).identity() == dd.load_drafter(folder, target).identity()
    )

    content = (folder / COMPACT_FILE).read_bytes()
    (folder / COMPACT_FILE).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(dd.InputError, match="damaged"):
        dd.load_drafter(folder, target)
