"""From prompt files to a corpus: the target answers, or a conversation brings its own answers."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ddtree_jax.engine.generation import in_order, updates
from ddtree_jax.engine.request import Request, prepare
from ddtree_jax.engine.scheduler import Engine
from ddtree_jax.errors import InputError
from ddtree_jax.files.prompts import Row
from ddtree_jax.files.storage import digest
from ddtree_jax.progress import log, progress
from ddtree_jax.targets.target import Target
from ddtree_jax.training.corpus import (
    CORPUS_VERSION,
    SHARD_DOCUMENTS,
    Corpus,
    Document,
    claim_for,
    shard_path,
    write_shard,
)
from ddtree_jax.training.features import FeatureCache, features_of
from ddtree_jax.training.format_1 import SAMPLE, check_answers
from ddtree_jax.training.recipe import CorpusRecipe

_ROUNDS_IN_A_STEP = 64

Source = Request | Document
Answered = tuple[Document, np.ndarray | None]  # with its features, if they came for free


def read_sources(
    target: Target, rows: Sequence[Row], recipe: CorpusRecipe, max_length: int
) -> list[Source]:
    """Checks and tokenises every row, before any long work. Reports those that it leaves out."""
    sources: list[Source] = []
    skipped: collections.Counter[str] = collections.Counter()
    max_length = min(max_length, target.config.context_length)
    for row in rows:
        try:
            source = _source(target, row.prompt, recipe, max_length)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from error
        if isinstance(source, str):
            skipped[source] += 1
        else:
            sources.append(source)
    for reason, count in skipped.items():
        log.warning("left out %d of %d rows: %s", count, len(rows), reason)
    if not sources:
        raise InputError(
            "no row is left to learn from; give shorter prompts or a longer row_length"
        )
    return sources


def _source(target: Target, prompt: Any, recipe: CorpusRecipe, max_length: int) -> Source | str:
    """Or the reason to leave the row out."""
    too_long = f"no room for an answer in {max_length} tokens"
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        if recipe.keep_answers and any(message["role"] == "assistant" for message in prompt):
            document = _conversation(target, prompt, recipe.thinking)
            cut = Document(document.tokens[:max_length], document.is_answer[:max_length])
            return cut if cut.is_answer.sum() > 1 else too_long
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
    request = Request(prompt, system=recipe.system, thinking=recipe.thinking, raw=recipe.raw)
    # Too long a prompt is left out, not refused.
    endless = target.replace(config=dataclasses.replace(target.config, context_length=2**31))
    ids = prepare(endless, request).prompt_ids
    if len(ids) + 2 > max_length:
        return too_long
    # Not cut to `max_length`, so that runs with other row lengths can share the answer.
    limit = min(recipe.max_new_tokens, target.config.context_length - len(ids))
    return Request(ids, max_new_tokens=limit, temperature=recipe.temperature, seed=recipe.seed)


def _conversation(target: Target, messages: list[dict[str, str]], thinking: bool) -> Document:
    """Finds each answer by the length of what precedes it, never by searching for a header."""
    if target.tokenizer is None:
        raise InputError(f"{target.name} has no tokenizer; give token ids, as `input_ids`")
    tokens = np.array(target.tokenizer.encode_chat(messages, thinking, answered=True), np.int32)
    is_answer = np.zeros(len(tokens), bool)

    def agreeing(ids: list[int]) -> int:
        # A template may write an earlier turn otherwise than a last one, without its reasoning.
        shared = min(len(ids), len(tokens))
        return int(np.argmin(np.append(tokens[:shared] == ids[:shared], False)))

    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and turn > 0:
            start = agreeing(target.tokenizer.encode_chat(messages[:turn], thinking))
            end = agreeing(target.tokenizer.encode_chat(messages[: turn + 1], thinking, True))
            stops = np.flatnonzero(np.isin(tokens[start:end], target.stop_ids))
            is_answer[start : start + stops[0] + 1 if len(stops) else end] = True
    return Document(tokens, is_answer)


def _describe(source: Source) -> list[Any]:
    if isinstance(source, Document):
        return [source.tokens.tolist(), source.is_answer.tolist()]
    return [source.prompt, source.max_new_tokens, source.temperature, source.seed]


def build_corpus(
    target: Target,
    sources: Sequence[Source],
    folder: Path,
    batch_size: int,
    cache: FeatureCache | None,
) -> Corpus:
    """Writes the shards that `folder` lacks, and their features if there is a cache."""
    version = claim_for(target, folder, "corpus", CORPUS_VERSION)
    groups = [sources[i : i + SHARD_DOCUMENTS] for i in range(0, len(sources), SHARD_DOCUMENTS)]
    names = [digest([_describe(source) for source in group]) for group in groups]
    missing = {
        name: group
        for name, group in zip(names, groups, strict=True)
        if not shard_path(folder, name).exists()
    }
    if version == 1 and (kept := next((name for name in names if name not in missing), None)):
        stored = Corpus.open(folder, [kept], target.config.vocab_size)
        _check_old_answers(target, stored, groups[names.index(kept)])
    requests = [s for group in missing.values() for s in group if isinstance(s, Request)]
    if cache and requests:
        cache.announce(target, sum(len(r.prompt) + (r.max_new_tokens or 0) for r in requests))
    answers = _answers(target, requests, batch_size, cache.layers if cache else ())
    with progress("Answering", len(missing)) if requests else contextlib.nullcontext() as show:
        for done, (name, group) in enumerate(missing.items(), 1):
            answered = [next(answers) if isinstance(s, Request) else (s, None) for s in group]
            features = [features for _, features in answered if features is not None]
            if cache:
                cache.check(target, name, answered[0][0].tokens)
            # Features first: a shard that exists is never answered again.
            if cache and len(features) == len(group):
                cache.write(name, features)
            write_shard(folder, name, [document for document, _ in answered])
            if show:
                show(done, f"shards of {SHARD_DOCUMENTS} prompts")
    corpus = Corpus.open(folder, names, target.config.vocab_size)
    if cache:
        cache.check(target, names[0], corpus[0].tokens)
        cache.fill(target, corpus)
    return corpus


def _check_old_answers(target: Target, stored: Corpus, sources: Sequence[Source]) -> None:
    last = (target.config.depth - 1,)
    asked = [(s, stored[n].tokens) for n, s in enumerate(sources) if isinstance(s, Request)]
    answers = [(r, ids, features_of(target, ids, last)[:, 0]) for r, ids in asked[:SAMPLE]]
    check_answers(stored.folder, target, answers)


def _answers(
    target: Target, requests: Sequence[Request], batch_size: int, layers: tuple[int, ...]
) -> Iterator[Answered]:
    # With a thousand rows, making text and fetching features would keep an accelerator waiting.
    kept = layers if target.platform.shares_memory else ()
    engine = Engine(target.replace(tokenizer=None), batch_size=batch_size, keep_features=kept)
    for reply in in_order(updates(engine, requests, _ROUNDS_IN_A_STEP)):
        if reply.error:
            raise InputError(reply.error)
        tokens = np.array(reply.prompt_ids + reply.token_ids, np.int32)
        yield Document(tokens, np.arange(len(tokens)) >= len(reply.prompt_ids)), reply.features
