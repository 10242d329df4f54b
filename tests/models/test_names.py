"""A model by its published names, and its one identity."""

import jax
import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.files.hub import open_model
from ddtree_jax.layers.checkpoint import Checkpoint
from tests import cases

FOLDERS = ["qwen3.5-hybrid/target", "references/moe-fused-experts", "references/nvfp4-moe"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_joined_and_stacked_weights_are_published_as_they_were_stored(folder):
    target = dd.load_target(cases.FIXTURES / folder)
    checkpoint, published = (
        Checkpoint(open_model(cases.FIXTURES / folder)),
        target.names.published(target),
    )
    assert set(published) == {name for name in checkpoint.unread if ".input_global" not in name}
    for name, array in published.items():
        stored = checkpoint.read(name, checkpoint.shape(name), ()).astype("f")
        np.testing.assert_allclose(
            np.asarray(array, "f").ravel(), stored.ravel(), 1e-6, err_msg=name
        )


@pytest.mark.parametrize("folder", FOLDERS[:2])
def test_the_identity_is_the_same_in_any_arithmetic_and_layout(folder):
    """On a model axis nothing is joined, and KV heads are repeated."""
    usual, other = (
        dd.load_target(cases.FIXTURES / folder, **options)
        for options in ({}, {"mesh": (1, 4), "dtype": "bfloat16"})
    )
    assert len(jax.tree.leaves(usual)) < len(jax.tree.leaves(other))
    assert usual.identity() == other.identity()


def test_the_identity_covers_every_weight_its_order_and_the_settings(tmp_path):
    target = cases.pair("qwen2-sliding-target")[0]
    leaves, structure = jax.tree.flatten(target)
    identities = {target.identity()}
    for n, leaf in enumerate(map(np.asarray, leaves)):
        nudged = leaf.copy()
        nudged.flat[-1] += 1
        identities.add(structure.unflatten([*leaves[:n], nudged, *leaves[n + 1 :]]).identity())
    swapped = target.head.with_matrix(target.head.weight.values[::-1])
    identities.add(target.replace(head=swapped).identity())
    folder = cases.edited("qwen2-sliding-target/target", tmp_path / "t", sliding_window=3)
    identities.add(dd.load_target(folder).identity())
    assert len(identities) == len(leaves) + 3
