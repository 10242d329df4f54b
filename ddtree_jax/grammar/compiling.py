"""Compiles a constraint to a matcher, after first trying it in a process with resource limits."""

import concurrent.futures
import functools
import json
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ddtree_jax.errors import InputError
from ddtree_jax.grammar import isolation
from ddtree_jax.grammar.constraints import Choice, Constraint, JsonSchema, Lark, Regex, schema_of
from ddtree_jax.grammar.either import Either
from ddtree_jax.grammar.matcher import Grammar, Matcher, parser_for
from ddtree_jax.grammar.refusals import (
    check_text,
    complaint,
    json_text,
    parser_limits,
)
from ddtree_jax.grammar.tools import Tools, alternative, has_lax_tools, loosened, plain_tools
from ddtree_jax.grammar.trial import try_out
from ddtree_jax.grammar.vocabulary import Vocabulary
from ddtree_jax.progress import log

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 64
_SHOWN_WARNINGS = 20
# How many times more work a token mask may take in decoding than in the trial (`trial.py`).
_MARGIN = 10
# The stack size of new threads is one setting for the whole process.
_STACK_SIZE_LOCK = threading.Lock()


def matcher_for(
    vocabulary: Vocabulary, constraint: Constraint, stop_ids: Sequence[int], salt: str | None = None
) -> Matcher | Either:
    """A matcher for one request. Only requests with the same `salt` share a compiled grammar.

    Raises:
        InputError: If the constraint is invalid, unsupported or past a limit.
    """

    def matcher(each: Constraint) -> Matcher:
        grammar = compiled(vocabulary, pickle.dumps(each), salt)
        if isinstance(grammar, str):
            raise InputError(grammar)
        return Matcher(vocabulary, grammar, stop_ids)

    constraint = _plain(constraint, vocabulary)
    if other := alternative(constraint, vocabulary.template):
        return Either(vocabulary, matcher(constraint), matcher(other[0]), other[1])
    return matcher(constraint)


def check(constraint: Constraint) -> None:
    """Raises InputError for the faults of a constraint that can be found without a model."""
    constraint = _plain(constraint, None)
    other = alternative(constraint, "")
    for each in [constraint, other[0]] if other else [constraint]:
        if refusal := _grammar(each, None).refusal:
            raise InputError(refusal)


@functools.lru_cache(maxsize=CACHED_GRAMMARS)
def compiled(vocabulary: Vocabulary, pickled: bytes, salt: str | None) -> Grammar | str:
    """A pickled constraint's compiled grammar, or the message that refuses it. Both are cached.

    `salt` only separates cache entries, since a fast hit would confirm a guess at another client's
    schema.
    """
    outcome = _grammar(pickle.loads(pickled), vocabulary)
    if outcome.refusal:
        return outcome.refusal
    for warning in outcome.warnings[:_SHOWN_WARNINGS]:
        log.warning("%s", warning)
    if len(outcome.warnings) > _SHOWN_WARNINGS:
        log.warning("the constraint has %d more warnings", len(outcome.warnings) - _SHOWN_WARNINGS)
    return Grammar(functools.partial(_parser, vocabulary, outcome.value))


def _parser(vocabulary: Vocabulary, lark: str, lexer_states: int) -> "LLMatcher":
    """Compiles in a thread with a large stack, as the caller's may be smaller than the trial's."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool, _STACK_SIZE_LOCK:
        usual = threading.stack_size(4 * isolation.STACK_BYTES)
        try:
            parser = pool.submit(parser_for, vocabulary, lark, parser_limits(_MARGIN, lexer_states))
        finally:
            threading.stack_size(usual)
    return parser.result()


def _grammar(constraint: Constraint, vocabulary: Vocabulary | None) -> isolation.Outcome:
    """Builds and tries the constraint's Lark in isolation. Exceeding a limit refuses it."""

    def attempt(build: Callable[..., str]) -> isolation.Outcome:
        recipe = vocabulary.recipe if vocabulary else None
        outcome = isolation.isolated(functools.partial(build, constraint), recipe)
        refusal = outcome.overrun and f"the constraint {outcome.overrun}; simplify it"
        return outcome._replace(refusal=outcome.refusal or refusal)

    first = attempt(_build)
    if not (first.refusal and has_lax_tools(constraint)):
        return first
    second, cause = attempt(_build_loosely), first.refusal.rpartition(";")[0]
    warning = f"{cause}; so tools that are not strict are held only to their arguments' types"
    return second._replace(warnings=(warning, *second.warnings))


def _build_loosely(tools: Tools, vocabulary: Vocabulary | None) -> str:
    return _build(loosened(tools), vocabulary)


def _build(constraint: Constraint, vocabulary: Vocabulary | None) -> str:
    lark = constraint.lark(vocabulary)
    if vocabulary is None:
        complaint(lark)  # Without a vocabulary, this only checks that llguidance does not crash.
        return lark
    own = constraint.otherwise if isinstance(constraint, Tools) else constraint
    try_out(vocabulary, lark, is_thorough=isinstance(own, Lark))
    return lark


def _plain(constraint: Constraint, vocabulary: Vocabulary | None) -> Constraint:
    """The same constraint, checked for size and in classes that another process can unpickle."""
    if isinstance(constraint, Tools):
        return plain_tools(constraint, lambda other: _plain(other, vocabulary))
    if type(constraint) is JsonSchema:
        return JsonSchema(json_text(schema_of(constraint.schema, "the schema"), "the schema"))
    if type(constraint) is Choice:
        constraint.lark()
        return Choice(json.loads(json.dumps(list(constraint.options))))
    if type(constraint) is Regex:
        check_text(constraint.pattern, "the regex")
        return constraint
    grammar = constraint.grammar if type(constraint) is Lark else constraint.lark(vocabulary)
    check_text(grammar, "the grammar")
    return Lark(grammar)
