import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.drafters import Anchors
from tests import cases

CASE = "qwen2-sliding-target"
KEPT = np.arange(1, 96, 2)


def converted(folder, layers=None, **changes):
    """The fixture's drafter in speculators' format, with the odd tokens as its vocabulary."""
    target, _ = cases.pair(CASE)
    tables = {
        "embed_tokens.weight": np.asarray(target.embedding.weight.values, jnp.bfloat16),
        "lm_head.weight": np.asarray(target.head.weight.values, jnp.bfloat16)[KEPT],
        "d2t": KEPT - np.arange(len(KEPT)),
        "t2d": np.arange(96) % 2 == 1,
    }
    cases.edited(f"{CASE}/drafter", folder, tensors=lambda tensors: tensors.update(tables))
    old = json.loads((folder / "config.json").read_text())
    for key in ("dflash_config", "architectures", "num_target_layers", "use_sliding_window"):
        del old[key]
    old["rope_parameters"]["partial_rotary_factor"] = 0.25
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": old
        | {"model_type": "llama", "mlp_bias": False}
        | (layers or {}),
        "aux_hidden_state_layer_ids": [1, 2, 3],
        "block_size": 8,
        "mask_token_id": 11,
        "draft_vocab_size": len(KEPT),
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return dd.load_drafter(folder, target)


def test_it_gives_the_reference_logits_for_its_own_vocabulary(tmp_path):
    target, drafter = cases.pair(CASE)[0], converted(tmp_path / "a")
    state = cases.prefill(target, drafter, dd.new_state(target, drafter, [cases.prompts(CASE)[2]]))
    blank = target.replace(embedding=jax.tree.map(jnp.zeros_like, target.embedding))
    draft = cases.draft(blank, drafter, state)
    wanted = cases.arrays(CASE)["draft_logits"][:, KEPT]
    np.testing.assert_allclose(draft.logits[0], wanted, atol=1e-4)
    np.testing.assert_array_equal(draft.vocabulary[0], KEPT)

    dd.save_drafter(drafter, tmp_path / "b")
    before, after = (safetensors.numpy.load_file(tmp_path / n / "model.safetensors") for n in "ab")
    np.testing.assert_equal(after, before)


def test_the_window_is_measured_from_the_anchor(tmp_path):
    layers = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 3}
    windowed = converted(tmp_path / "a", layers, sliding_window_non_causal=True)
    target, whole = cases.pair(CASE)[0], converted(tmp_path / "b")
    features = np.random.default_rng(0).normal(size=(1, 12, 3, 48)).astype(np.float32)
    cache, at = whole.cache_of(target, jnp.zeros((1, 12), int), features), jnp.array([[10]])
    np.testing.assert_allclose(
        windowed(target, cache, Anchors(at, at, 0 * at, 7)),
        whole(target, cache, Anchors(at, at, at - 3, 7)),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"mlp_bias": True}, "mlp_bias"), ({"target_hidden_size": 64}, "64")],
)
def test_what_it_cannot_do_is_refused(changes, message, tmp_path):
    with pytest.raises(dd.InputError, match=message):
        converted(tmp_path / "a", **changes)
