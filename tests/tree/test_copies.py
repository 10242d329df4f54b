"""What the fitted shapes take from the request's own text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ddtree_jax.evaluation.recorded.likelihood import silent_network
from ddtree_jax.tree import Draft, NGram, NoiseAware, growth
from ddtree_jax.tree.copies import LONGEST, Matches
from ddtree_jax.tree.evidence import FEATURES, LINEAR_FEATURES, PATH_FEATURES
from ddtree_jax.tree.fitted import MODELS, Fitted
from ddtree_jax.tree.network import WIDTH
from ddtree_jax.tree.ngrams import Counts
from ddtree_jax.tree.noise import Noise
from tests.tree.test_growth import paths

pytestmark = pytest.mark.slow


def draft_after(context):
    """Its two slots guess the tokens 0 to 31."""
    context, logits = jnp.array(context), -jnp.tile(jnp.arange(64.0) / 50, (2, 1))
    return Draft(context[-1], jnp.array(1), logits, context=context)


def paths_of(shape, draft):
    return paths(jax.device_get(jax.jit(NGram.__call__)(shape, draft)))


def test_match_lengths():
    context = jnp.array([-1, -1, 5, 6, 7, 5, 6, 8, 6, 9])
    found = jax.jit(Matches.of)(context, jnp.array([[-1, -1, 5, 6], [6, 7, 5, 6]])).length
    assert found.tolist() == [[-1, -1, 0, 0, 2, 0, 0, 2, 0, 1], [-1, -1, 0, 0, 2, 0, 0, 4, 0, 1]]


@pytest.mark.parametrize("length", [6, 120])
def test_the_evidence_equals_a_count_over_the_text(length):
    random = np.random.default_rng(0)
    text = np.resize(random.choice([1, 2, 40, 41], 11), length).tolist()
    text[length // 2] = 42
    gather = jax.jit(lambda draft, *path: NGram().witness(draft)(*path))
    for depth in (0, 1, 9):
        path = [text[-1], *np.resize(text[:11], length + depth)[length:].tolist()]
        padded = jnp.array([[-1] * (9 - depth) + path])
        evidence = jax.device_get(gather(draft_after([-1] * 3 + text), padded, depth))
        history = text + path[1:]

        def matched(at, history=history):
            same = [a == b for a, b in zip(text[:at][::-1], history[::-1], strict=False)]
            return min([*same, False].index(False), LONGEST)

        features = dict(zip(FEATURES, evidence.of_options[0], strict=True))
        tokens = evidence.tokens[0, :-1].tolist()
        for n in (0, 1, 4, 8):
            followers = [token for at, token in enumerate(text) if matched(at) >= n]
            counts = np.array([followers.count(token) for token in tokens])
            wanted = np.append(counts, len(followers) - counts.sum()) / (len(followers) + 0.5)
            np.testing.assert_allclose(features[f"share_{n}"], wanted, atol=1e-6)
        others = [(matched(at), at, t) for at, t in enumerate(text) if t > 31 and matched(at)]
        assert tokens[-1] == max(others, default=[-1])[-1]
        of_path = dict(zip(PATH_FEATURES, evidence.of_path[0], strict=True))
        assert np.expm1(of_path["longest"]) == pytest.approx(max(map(matched, range(length))))
        assert of_path["beyond"] == (depth > 1)


def test_ngram_copies_a_phrase_that_the_drafter_did_not_guess():
    draft = draft_after([-1] * 4 + [*range(50, 57), 1, 50, 51, 52, 53])
    found = paths_of(NGram(40, fitted=Fitted.guess()), draft)
    assert found[0] == (54,)
    assert next(path for path in found if len(path) == 2) == (54, 55)


def test_a_copy_goes_beyond_the_block_only_with_the_networks_that_were_fitted_for_that():
    draft = draft_after([*range(40, 60), 1, *range(40, 45)])
    weights = Fitted.guess().weights["greedy"].at[:, LINEAR_FEATURES.index("seen_4")].set(9)
    fitted = Fitted(dict.fromkeys(MODELS, weights))
    assert max(paths_of(NGram(12, fitted=fitted), draft), key=len) == (45, 46)
    fitted = fitted.replace(networks=dict.fromkeys(MODELS, silent_network()))
    assert paths_of(NGram(12, fitted=fitted), draft)[-1] == tuple(range(45, 57))
    assert max(map(len, paths_of(NoiseAware(12, fitted=fitted, ngram=False), draft))) <= 2


def test_the_tree_is_the_same_a_depth_at_a_time_as_on_a_gpu(monkeypatch):
    random = np.random.default_rng(0)
    text = np.resize(random.choice([1, 2, 3, 40, 41], 13), 50)
    text[[5, 20, 25]] = 4, 5, 6  # so that the copies branch
    noise = Noise(jnp.array([1, 2], jnp.uint32), jnp.float32(0.5))
    draft = draft_after(text).replace(noise=noise)
    networks = {m: silent_network().replace(output=0.1 * random.normal(size=WIDTH)) for m in MODELS}
    counts = Counts.of([(text, text > 0)], 1024)
    weights = Fitted.guess().weights["greedy"].at[:, LINEAR_FEATURES.index("seen_4")].set(2)
    shape = NoiseAware(12, fitted=Fitted(dict.fromkeys(MODELS, weights), counts, False, networks))
    node_by_node = paths_of(shape, draft)
    monkeypatch.setattr(growth, "by_device", lambda x, cuda, other: cuda(x))
    assert paths(jax.device_get(jax.jit(shape.__call__)(draft))) == node_by_node
    assert 2 < max(map(len, node_by_node)) < 12
