"""`generate` and `stream`, which run an `Engine` over some prompts."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from ddtree_jax.decode.rules import Rule
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import TreeChoice
from ddtree_jax.engine.engine import Engine
from ddtree_jax.engine.policies import Policy
from ddtree_jax.engine.reply import Reply, Update
from ddtree_jax.engine.request import Prompt, Request, check_settings
from ddtree_jax.errors import InputError
from ddtree_jax.progress import log
from ddtree_jax.settings import from_table, is_integer
from ddtree_jax.targets.target import Target

MAX_SAMPLES = 65_536
STREAMING_ROUNDS = 2
_SECONDS_IN_A_STEP = 0.15


def generate(
    target: Target,
    drafter: Drafter | None,
    prompts: Iterable[Request | Prompt],
    *,
    tree: TreeChoice = "auto",
    policy: Policy | None = None,
    batch_size: int = 1,
    attention: str = "auto",
    samples: int = 1,
    trace: bool = False,
    grammar_aware: bool = True,
    rule: Rule | None = None,
    **settings: Any,
) -> list[Reply]:
    """Generates a reply for each prompt, in order. The tokens are exactly the target's.

    Args:
        target, drafter, tree, policy, batch_size, attention, trace, grammar_aware, rule: As for
            `Engine`.
        prompts: Each is text, chat messages, token ids, or a `Request` with its own settings.
        samples: The number of replies for each prompt. They are consecutive in the result.
        **settings: Fields of `Request`, such as `max_new_tokens`, `temperature` and `seed`.
            With no `seed`, each copy of a prompt is another sample. A `Request` is left as it is.

    Raises:
        InputError: If every request fails. If only some do, their replies say why.
    """
    engine = Engine(
        target,
        drafter,
        tree=tree,
        policy=policy,
        batch_size=batch_size,
        attention=attention,
        trace=trace,
        grammar_aware=grammar_aware,
        rule=rule,
    )
    replies = list(in_order(updates(engine, requests_for(prompts, samples, **settings))))
    failures = [(index, reply.error) for index, reply in enumerate(replies) if reply.error]
    if failures and len(failures) == len(replies):
        raise InputError(failures[0][1])
    for index, error in failures:
        log.warning("request %d failed: %s", index, error)
    return replies


def stream(
    target: Target,
    drafter: Drafter | None,
    prompt: Request | Prompt,
    *,
    tree: TreeChoice = "auto",
    policy: Policy | None = None,
    attention: str = "auto",
    grammar_aware: bool = True,
    **settings: Any,
) -> Iterator[Update]:
    """Like `generate` for one prompt, but yields updates as they come. The last has the `Reply`."""
    engine = Engine(
        target, drafter, tree=tree, policy=policy, attention=attention, grammar_aware=grammar_aware
    )
    for update in updates(engine, requests_for([prompt], **settings), STREAMING_ROUNDS):
        if update.reply and update.reply.error:
            raise InputError(update.reply.error)
        yield update


def requests_for(
    prompts: Iterable[Request | Prompt], samples: int = 1, **settings: Any
) -> list[Request]:
    """A request for each sample of each prompt, as `generate` describes them."""
    if isinstance(prompts, str | Request):
        raise InputError("prompts must be a list; put a single prompt in brackets")
    if not is_integer(samples) or not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"samples cannot be {samples!r}; use 1 to {MAX_SAMPLES}")
    check_settings(from_table(Request, {"prompt": "", **settings}, "the call"))
    prompts, requests = list(prompts), []
    is_unseeded = bool(settings.get("temperature")) and "seed" not in settings
    copies = copy_numbers(
        _prompt_key(prompt) if is_unseeded and not isinstance(prompt, Request) else index
        for index, prompt in enumerate(prompts)
    )
    for prompt, copy in zip(prompts, copies, strict=True):
        request = prompt if isinstance(prompt, Request) else Request(prompt, **settings)
        requests += [later_sample(request, copy * samples + sample) for sample in range(samples)]
    return requests


def copy_numbers(keys: Iterable[Hashable]) -> Iterator[int]:
    """For each key, how many equal keys came before it."""
    seen: collections.Counter[Hashable] = collections.Counter()
    for key in keys:
        yield seen[key]
        seen[key] += 1


def later_sample(request: Request, offset: int) -> Request:
    """The same request, with the sampling noise of the sample that is `offset` further on."""
    return dataclasses.replace(request, sample=request.sample + offset) if offset else request


def _prompt_key(prompt: Any) -> str:
    """A key that is equal for equivalent forms of a prompt. The prompt may still be invalid."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    items = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(items, list | tuple):
        return repr(items)
    return repr([sorted(map(repr, x.items())) if isinstance(x, dict) else str(x) for x in items])


def unhurried_rounds(engine: Engine) -> int:
    """How many rounds a step should run when nothing is streamed, to amortise the call's cost."""
    return min(max(int(_SECONDS_IN_A_STEP / (engine.round_seconds or 1)), 8), 32)


def updates(engine: Engine, requests: Iterable[Request], max_rounds: int = 0) -> Iterator[Update]:
    """Submits all the requests at once, and yields the engine's updates until they finish."""
    for request in requests:
        engine.submit(request)
    while engine.unfinished:
        yield from engine.step(max_rounds or unhurried_rounds(engine))


def in_order(updates: Iterable[Update]) -> Iterator[Reply]:
    """Yields a new engine's replies in submission order, each as early as that order allows."""
    done: dict[int, Reply] = {}
    following = 0
    for update in updates:
        if update.reply:
            done[update.ticket] = update.reply
        while following in done:
            yield done.pop(following)
            following += 1
