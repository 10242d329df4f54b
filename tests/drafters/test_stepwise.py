"""Drafters that take a step a depth, against their own packages and against brute force."""

import dataclasses
import heapq
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import ddtree_jax as dd
from ddtree_jax.drafters import Anchors
from ddtree_jax.drafters.stepwise.beam import Search
from ddtree_jax.drafters.stepwise.lookup import LONGEST, VOTES
from ddtree_jax.evaluation import record
from ddtree_jax.training import new_drafter
from tests import cases, toys
from tests.drafters import stepwise

pytestmark = pytest.mark.slow

ROOT, STEPS = 9, 4
exhaustive = pytest.mark.exhaustive


@jax.jit
def teacher_forced(target, drafter, text, outputs):
    features = jnp.stack([outputs[n] for n in drafter.config.feature_layers], axis=2)
    cache, at = drafter.cache_of(target, text, features), jnp.array([[ROOT]])
    path = text[:, None, ROOT : ROOT + STEPS + 1]
    predicted = drafter.predict(target, cache, Anchors(path[..., 0], at, 0 * at, STEPS), path)
    return predicted.head(predicted.hidden)[0, 0]


@pytest.mark.parametrize(
    "name",
    [
        *("eagle3.1", "specforge", "qwen3.5-mtp", "deepseek-mtp"),
        *(pytest.param(name, marks=exhaustive) for name in ("joint-norm", "deepspec")),
    ],
)
def test_the_logits_are_those_of_the_formats_own_package(name):
    target, drafter = stepwise.pair(name)
    expected = safetensors.numpy.load_file(stepwise.FOLDER / name / "expected.safetensors")
    text = expected["text"][None].astype(np.int32)
    logits = teacher_forced(target, drafter, text, cases.forward(target, text)[1])
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-4)


def first_tree(target, drafter, prompt, shape):
    state = cases.prefill(target, drafter, dd.new_state(target, drafter, [prompt]))
    trees = jax.jit(dd.build)(shape, cases.draft(target, drafter, state))
    _, tree = jax.tree.map(lambda x: x[0], trees).unpadded()
    paths = [()]
    for token, parent in zip(tree.token[1:].tolist(), tree.parent[1:], strict=True):
        paths.append((*paths[parent], token))
    return [*prompt, int(tree.token[0])], dict(zip(paths, tree.log_prob.tolist(), strict=True))


def best_paths(children, budget, depth):
    heap, found = [(0.0, ())], {}
    while heap and len(found) <= budget:
        cost, path = heapq.heappop(heap)
        found[path] = -cost
        for token, log_prob in children(path).items() if len(path) < depth else ():
            heapq.heappush(heap, (cost - log_prob, (*path, token)))
    return found


@pytest.mark.parametrize("case", ["qwen3.5-hybrid", pytest.param("qwen3-moe", marks=exhaustive)])
def test_a_language_models_tree_holds_its_most_probable_paths(case):
    target, model = cases.pair("qwen3")[0], cases.pair(case)[0]
    drafter = dd.load_drafter(cases.FIXTURES / case / "target", target).with_block_size(6)
    # A step has room for fewer nodes than the search finds, so it must keep the right ones.
    drafter = drafter.replace(search=Search(width=12, nodes=17))
    text, tree = first_tree(target, drafter, cases.prompts("qwen3")[3], dd.BestFirst(12))

    def children(path):
        tokens = np.pad([*text, *path], (0, 5 - len(path)))[None]
        logits = cases.forward(model, tokens)[0][0, len(text) + len(path) - 1]
        return dict(enumerate(jax.nn.log_softmax(logits).tolist()))

    assert tree == pytest.approx(best_paths(children, 12, 5), abs=1e-3)
    assert 2 < max(map(len, tree)) < len(tree) - 1


@pytest.mark.parametrize("seed", range(3))
def test_lookups_tree_holds_the_paths_with_the_most_votes(seed):
    target, random = cases.pair("qwen3")[0], np.random.default_rng(seed)
    phrases = [random.integers(6, size=n).tolist() for n in (1, 2, 3, 20)]
    prompt = [token for n in random.integers(4, size=12) for token in phrases[n]][-90:]
    drafter = dd.load_drafter("lookup", target).with_block_size(7)
    drafter = drafter.replace(search=Search(width=10, nodes=60, candidates=96))
    text, tree = first_tree(target, drafter, prompt, dd.BestFirst(10))

    def children(path):
        def matched(place):
            pairs = zip(text[place::-1], [*text, *path][::-1], strict=False)
            return min([*(a == b for a, b in pairs), False].index(False), LONGEST)

        lengths, votes = [matched(place) for place in range(len(text) - 1)], {}
        for place, length in enumerate(lengths):
            divisor = (
                lengths.count(length) ** VOTES.sharing * (len(lengths) - place) ** VOTES.fading
            )
            following = text[place + 1]
            votes[following] = votes.get(following, 0) + np.exp(VOTES.by_length[length]) / divisor
        return {token: np.log(vote / (1 + sum(votes.values()))) for token, vote in votes.items()}

    assert tree == pytest.approx(best_paths(children, 10, 6), abs=1e-3)


def test_lookup_is_the_default_and_copies_deep_but_only_from_the_requests_own_text():
    target = toys.pair()[0]
    prompts = [[*range(26), 0, 1, 2], [0, 1, 2], [0, 1, 2]]
    seen, *unseen = dd.generate(
        target,
        dd.load_drafter(None, target),
        prompts,
        tree=dd.Chain(),
        max_new_tokens=20,
        batch_size=2,
    )
    assert seen.rounds[0] > 10
    assert [reply.rounds for reply in unseen] == [[1] * 19] * 2


@exhaustive
def test_a_model_that_drafts_for_itself_follows_the_noise_until_a_step_no_longer_pays():
    target = cases.pair("qwen3")[0]
    drafter = dd.load_drafter(cases.FIXTURES / "qwen3/target", target).with_block_size(4)
    drafter = drafter.replace(search=Search(2, 4, candidates=96, worth=1e-9))
    settings = {"tree": dd.Chain(), "temperature": 1.5, "max_new_tokens": 21, "stop_ids": ()}
    [reply] = dd.generate(target, drafter, cases.prompts("qwen3")[:1], **settings)
    assert reply.rounds == [4] * 5
    stopped = drafter.replace(search=dataclasses.replace(drafter.search, worth=1.1))
    assert len(first_tree(target, stopped, [3, 4], dd.Chain())[1]) == 2


def test_a_language_model_with_other_tokens_is_refused(tmp_path):
    target, folder = toys.pair()[0], toys.write_target(tmp_path / "other", toys.counting())
    assert dd.load_drafter(folder, target).kind == "language-model"
    words = folder / "tokenizer.json"
    words.write_text(words.read_text().replace('"c":', '"C":'))
    with pytest.raises(dd.InputError, match="token 2 is 'C' there, and 'c' in the target's"):
        dd.load_drafter(folder, target)
    with pytest.raises(dd.InputError, match="vocabulary of 96 tokens and the target one of 32"):
        dd.load_drafter(cases.FIXTURES / "qwen3/target", target)


def with_added_token(folder, text, rows=toys.VOCAB):
    """A counting model whose token 28 is `text`, and whose embedding is cut or padded to `rows`."""
    toys.write_target(folder, toys.counting(c=28))
    if text:
        words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        words.add_special_tokens([text])
        words.save(str(folder / "tokenizer.json"))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        # The extra rows are louder copies of the first, so that a larger model prefers them.
        tensors[name] = np.concatenate([tensors[name], 2 * tensors[name]])[:rows]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(toys.CONFIG | {"vocab_size": rows}))
    return folder


@pytest.mark.parametrize(
    ("targets", "drafters", "rows"),
    [
        ("<think>", None, 28),
        (None, "<think>", 36),
        pytest.param("<think>", "<reserved>", 32, marks=pytest.mark.exhaustive),
    ],
)
def test_a_language_model_may_differ_in_added_tokens(targets, drafters, rows, tmp_path):
    target = dd.load_target(with_added_token(tmp_path / "target", targets))
    model = with_added_token(tmp_path / "model", drafters, rows)
    requests = [
        dd.Request([28, 31, 7], max_new_tokens=30, stop_ids=(), temperature=temperature, seed=1)
        for temperature in (0, 1.5)
    ]
    drafted = dd.generate(target, dd.load_drafter(model, target), requests, tree=dd.BestFirst(4))
    plain = dd.generate(target, None, requests)
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
    assert 28 in plain[0].token_ids
    assert max(drafted[0].rounds) > 1


def test_what_a_kind_cannot_do_is_refused_by_name(tmp_path):
    target, hybrid = cases.pair("qwen3")[0], cases.pair("qwen3.5-hybrid")[0]
    with pytest.raises(dd.InputError, match="type qwen3 has no MTP head"):
        dd.load_drafter("mtp", target)
    with pytest.raises(dd.InputError, match="has no MTP head, since it lacks mtp"):
        dd.load_drafter("mtp", hybrid)
    with pytest.raises(dd.InputError, match="lookup drafter has no files"):
        dd.save_drafter(dd.load_drafter("lookup", target), tmp_path)
    with pytest.raises(dd.InputError, match="lookup is not trained"):
        new_drafter(target, kind="lookup")
    with pytest.raises(dd.InputError, match="mtp has no checkpoint"):
        new_drafter(target, start_from="mtp")
    with pytest.raises(dd.InputError, match="has recurrent layers"):
        record(target, dd.load_drafter(hybrid.name, target), [[1, 2]], max_new_tokens=3)


def reconfigured(folder, **changes):
    shutil.copytree(stepwise.FOLDER / "specforge", folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return dd.load_drafter(folder, cases.pair("qwen3")[0])


IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, (1, 1, 0)),
        ({"eagle_config": {IDS: [1, 1, 0], "use_aux_hidden_state": True}}, (1, 1, 0)),
        ({"eagle_config": {IDS: [2, 2, 1]}}, (1, 1, 0)),
        ({"eagle_config": {IDS: [1, 2, 3]}, IDS: [1, 2, 3]}, (0, 1, 2)),
        ({"eagle_config": {IDS: [1, 2, 3]}, "target_layer_ids": [1, 2, 3]}, (1, 2, 3)),
    ],
)
def test_eagle_3s_layers_are_counted_as_each_format_does(changes, layers, tmp_path):
    drafter = reconfigured(tmp_path / "first", **changes)
    dd.save_drafter(drafter, tmp_path / "again")
    again = dd.load_drafter(tmp_path / "again", cases.pair("qwen3")[0])
    assert (again.config.feature_layers, again.config) == (layers, drafter.config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eagle_config": {IDS: [1, 2, 3]}}, "count in two ways"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state = False"),
        ({"eagle_config": {"novelty": 1}}, "novelty = 1"),
        ({"parallel_drafting": True}, "parallel_drafting"),
        ({IDS: [0, 1, 2]}, "reads the target's embedding"),
    ],
)
def test_an_eagle_3_layout_is_never_guessed(changes, message, tmp_path):
    with pytest.raises(dd.InputError, match=message):
        reconfigured(tmp_path, **changes)
