"""DFlash, DSpark and Domino as others save them, against those trainers' own logits."""

import functools
import heapq
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ddtree_jax as dd
from ddtree_jax.drafters.kinds import config_json, parse_config
from ddtree_jax.training import Batch, new_drafter
from ddtree_jax.training.step import drafter_inputs, with_features
from ddtree_jax.tree import Draft
from ddtree_jax.tree.draft import each_row
from tests import cases

HEADS = cases.FIXTURES / "heads"
NAMES = sorted(path.name for path in HEADS.iterdir())
QUICK = (
    "deepspec-dspark",
    "speculators-dspark-gated",
    "specforge-domino",
    "modelopt-dflash-window",
)


def config_of(name):
    return json.loads((HEADS / name / "config.json").read_text())


def expected(name):
    return safetensors.numpy.load_file(HEADS / name / "expected.safetensors")


def the_target():
    return cases.pair("qwen3")[0]


@functools.cache
def loaded(name):
    """The drafter, and a batch of the reference's text and anchors."""
    drafter, arrays = dd.load_drafter(HEADS / name, the_target()), expected(name)
    tokens, anchors = (arrays[key].astype(np.int32) for key in ("tokens", "anchors"))
    batch = Batch(tokens, tokens >= 0, 0 * tokens, anchors[None])
    return drafter, jax.jit(with_features)(the_target(), drafter, batch)


def true_paths(drafter, batch):
    return batch.tokens[0][batch.anchors[0, :, None] + jnp.arange(drafter.depth + 1)]


@jax.jit
def taught(target, drafter, batch, paths):
    """Training's log-probabilities along a path from each anchor."""
    prediction = drafter.predict(*drafter_inputs(target, drafter, batch, "float32"), paths[None])
    return jax.nn.log_softmax(prediction.head(prediction.hidden))[0]


def drafts_of(target, drafter, batch):
    _, cache, anchors = drafter_inputs(target, drafter, batch, "float32")
    blank = Draft.blank(anchors.root.T, anchors.position[0], drafter.depth, None)
    return drafter.read_out(target, drafter.states(target, cache, anchors)[0], blank)


@jax.jit
def decoded(target, drafter, batch):
    """Decoding's log-probabilities along the true tokens, in the order of the ids."""

    def one_row(draft, path):
        if draft.selector is None:
            return jax.nn.log_softmax(draft.logits)

        def after(slot):
            tokens, log_probs = draft.after(slot, jnp.roll(path, -1 - slot)[None])
            return log_probs[0, jnp.argsort(tokens)]

        return jax.lax.map(after, jnp.arange(draft.slots))

    return each_row(one_row, drafts_of(target, drafter, batch), true_paths(drafter, batch))


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in NAMES]
)
def test_decoding_and_training_give_the_logits_of_the_reference(name):
    (drafter, batch), wanted = loaded(name), jax.nn.log_softmax(expected(name)["logits"])
    if drafter.kind != "eagle3":  # which searches for itself
        np.testing.assert_allclose(decoded(the_target(), drafter, batch), wanted, atol=3e-4)
    if drafter.kind != "dflash2":  # whose selector has a loss of its own
        found = taught(the_target(), drafter, batch, true_paths(drafter, batch))
        np.testing.assert_allclose(found, wanted, atol=3e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_drafter_has_the_same_tensors_and_settings(name, tmp_path):
    drafter = dd.load_drafter(HEADS / name, the_target())
    dd.save_drafter(drafter, tmp_path)
    assert dd.load_drafter(tmp_path, the_target()).config == drafter.config
    files = (folder / "model.safetensors" for folder in (tmp_path, HEADS / name))
    np.testing.assert_equal(*map(safetensors.numpy.load_file, files))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("exported")])
def test_a_new_drafter_is_still_written_as_the_reference_read_it(name):
    target = the_target().replace(name="tests/fixtures/qwen3/target")
    drafter = new_drafter(target, **json.loads((HEADS / name / "recipe.json").read_text()))
    assert config_json(drafter) | {"dtype": "bfloat16"} == config_of(name)
    stored = safetensors.numpy.load_file(HEADS / name / "model.safetensors")
    assert jax.tree.map(np.shape, drafter.tensors()) == jax.tree.map(np.shape, stored)


@pytest.mark.parametrize(
    "name", ["specforge-domino", pytest.param("specforge-dspark-rnn", marks=pytest.mark.exhaustive)]
)
def test_a_tree_holds_the_best_paths_by_their_own_scores(name):
    (drafter, batch), target, budget = loaded(name), the_target(), 30
    shape = dd.BestFirst(budget, temperature=0.2)  # Random drafts are too flat for deep trees.
    build = jax.jit(lambda *inputs: dd.build(shape, drafts_of(*inputs)))
    tree = jax.tree.map(lambda x: np.asarray(x[0]), build(target, drafter, batch))
    paths = [(int(tree.token[0]),)]
    for token, parent in zip(tree.token[1:], tree.parent[1:], strict=True):
        paths.append((*paths[parent], int(token)))

    heap, best = [(0.0, paths[0])], {}
    while len(best) <= budget:
        cost, path = heapq.heappop(heap)
        best[path] = -cost
        if len(path) <= drafter.depth:
            padded = np.tile(np.pad(path, (0, drafter.depth + 1 - len(path))), (3, 1))
            log_probs = taught(target, drafter, batch, padded.astype(np.int32))
            log_probs = np.asarray(jax.nn.log_softmax(log_probs / shape.temperature))
            for token, log_prob in enumerate(log_probs[0, len(path) - 1].tolist()):
                heapq.heappush(heap, (cost - log_prob, (*path, token)))
    assert dict(zip(paths, tree.log_prob, strict=True)) == pytest.approx(best, abs=1e-3)
    assert max(map(len, paths)) > 3


def test_a_shortlist_narrows_the_correction_too():
    (drafter, batch), kept = loaded("deepspec-dspark"), list(range(3, 96, 4))
    found = decoded(the_target(), drafter.restricted(the_target(), kept), batch)
    wanted = jax.nn.log_softmax(expected("deepspec-dspark")["logits"][..., kept])
    np.testing.assert_allclose(found, wanted, atol=3e-4)


def parsed(name, nested=None, **changes):
    raw = config_of(name) | changes
    if nested:
        raw["dflash_config"] = raw["dflash_config"] | nested
    return parse_config({key: value for key, value in raw.items() if value is not None})[1]


DFLASH, DSPARK, SPECULATORS = (
    "modelopt-dflash-causal",
    "deepspec-dspark",
    "speculators-dspark-gated",
)


@pytest.mark.parametrize(
    ("name", "changes", "drafts"),
    [
        (DFLASH, {}, 3),
        (DFLASH, {"shift_label": True}, 4),
        (DFLASH, {"nested": {"sample_from_anchor": True}}, 4),
        (DSPARK, {}, 4),
        (DSPARK, {"sample_from_anchor": False}, 3),
        (DSPARK, {"dspark_bonus_anchor": True}, 3),
        (SPECULATORS, {"sample_from_anchor": None}, 4),
    ],
)
def test_every_key_of_the_layout_is_obeyed(name, changes, drafts, caplog):
    config = parsed(name, **changes)
    assert (config.slots, config.block_size - 1, config.shifted) == (4, drafts, drafts == 4)
    assert (config.identity() == parsed(name).identity()) == (config == parsed(name))
    assert not caplog.records


@pytest.mark.parametrize("key", ["causal", "causal_head"])
def test_a_causal_block_under_any_name(key):
    for value in (False, True):
        config = parsed(DFLASH, {"causal": None, key: value})
        assert config.causal == (value, value)
        assert config.as_json()["is_causal"] == value


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (DFLASH, {"shift_label": False, "nested": {"shift_label": True}}, "disagree"),
        (DFLASH, {"shift_label": "false"}, "shift_label cannot be 'false'"),
        (DFLASH, {"nested": {"causal_head": False}}, "causal and causal_head disagree"),
        (DFLASH, {"nested": {"attention_sink_bias": True}}, "attention_sink_bias"),
        (DFLASH, {"nested": {"markov_rank": 4}}, "markov_rank"),
        (DFLASH, {"nested": {"projector_type": "lilicorr"}}, "lilicorr is not supported"),
        (DFLASH, {"projector_type": "dfly"}, "dfly is not supported"),
        (DFLASH, {"architectures": ["LiLiCorrDraftModel"]}, "LiLiCorrDraftModel is not"),
        (DFLASH, {"architectures": ["DSpineDraftModel"]}, "DSpineDraftModel is not"),
        ("modelopt-domino", {"architectures": ["DFlash2DraftModel"]}, "with a domino head"),
        ("modelopt-dspark", {"sample_from_anchor": False}, "disagree"),
        (DSPARK, {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel is not"),
        (DSPARK, {"architectures": ["K3DSparkModel"]}, "K3DSparkModel is not"),
        (DSPARK, {"architectures": ["DSparkDraftModel"], "model_type": "deepseek_v4"}, "v4 is not"),
        (DSPARK, {"attention_mode": "mla"}, "MLA attention is not"),
        (DSPARK, {"markov_head_type": "lstm"}, "markov_head_type cannot be 'lstm'"),
        (DSPARK, {"markov_head_type": "rnn", "sample_from_anchor": False}, "rnn head with"),
        (DSPARK, {"dspark_block_size": 5}, "dspark_block_size and block_size disagree"),
        (SPECULATORS, {"speculators_model_type": "xpress"}, "xpress is not"),
        (SPECULATORS, {"speculators_model_type": "peagle"}, "peagle is not"),
        (SPECULATORS, {"sample_from_anchor": None, "block_size": 5}, "which slot predicts what"),
    ],
)
def test_what_is_unknown_or_contradictory_is_refused_by_name(name, changes, message):
    with pytest.raises(dd.InputError, match=message):
        parsed(name, **changes)
