"""The engine: takes requests, has the scheduler's steps run, and reports what they added."""

import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ddtree_jax.decode.pool import one_page_of_each
from ddtree_jax.decode.rules import Rule
from ddtree_jax.decode.state import Sequences, capacity_for
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import TreeChoice, name_in_use
from ddtree_jax.engine.batches import stages_of
from ddtree_jax.engine.clients import ClientJob
from ddtree_jax.engine.guided import row_of, steering_for
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.engine.kernel_tests import run_self_tests
from ddtree_jax.engine.models import Models, usual_nodes
from ddtree_jax.engine.pages import PageAllocator
from ddtree_jax.engine.planner import Load, Plan, Planner, default_policy
from ddtree_jax.engine.policies import Policy
from ddtree_jax.engine.pool_size import CHUNKS_IN_A_STEP, layout_for
from ddtree_jax.engine.prefix_cache import PrefixCache
from ddtree_jax.engine.reply import Update
from ddtree_jax.engine.request import Job, Prompt, Request, prepare
from ddtree_jax.engine.runner import MOST_ROUNDS, Runner
from ddtree_jax.engine.scheduler import Scheduler, Step
from ddtree_jax.engine.warming import Warmer
from ddtree_jax.errors import InputError
from ddtree_jax.progress import log
from ddtree_jax.settings import is_integer
from ddtree_jax.targets.target import Target

MAX_BATCH_SIZE = 4096


def check_batch_size(batch_size: int) -> None:
    if not is_integer(batch_size) or not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"the batch size cannot be {batch_size!r}; use 1 to {MAX_BATCH_SIZE}")


def _checked_layers(target: Target, layers: Sequence[int]) -> tuple[int, ...]:
    depth = len(target.layers)
    kept = tuple(layers) if isinstance(layers, Iterable) else None
    if kept is None or not all(is_integer(layer) and -depth <= layer < depth for layer in kept):
        raise InputError(
            f"keep_features cannot be {layers!r}; use a list of layers from 0 to {depth - 1}"
        )
    return kept


class Engine:
    """Takes requests as they arrive, and keeps up to `batch_size` of them decoding.

    A request's tokens depend on nothing but the request. Use an engine from one thread.

    Args:
        target: The model whose output is wanted.
        drafter: None for plain decoding.
        tree: A shape or its name; None for plain decoding. `auto` is `NoiseAware()` if the
            drafter has fitted weights, else `Shortlist()` if it has one, else `BestFirst()`.
        policy: Chooses the budget. By default it is the tree's own, or adaptive if it has none.
        batch_size: The most rows decoded together.
        attention: `auto`, `xla`, `cpu`, `sm90`, `sm100` or `sm120`.
        keep_features: Target layers whose outputs each reply should carry.
        trace: Whether each reply should carry its rounds' trees. A step is then one round.
        grammar_aware: False drafts for a constrained request as if it were free, for comparison.
        prefix_cache_bytes: The most of the KV cache that earlier requests keep, for prompts that
            start alike. An eighth of the free memory if None; 0 keeps none.
        kv_cache_bytes: The size of the KV cache. If None, it is what the batch and the prefixes
            could fill, up to three quarters of the free memory.
        rule: A verification rule of your own. The output is then no longer the target's.
        learn: A folder. The engine then trains the drafter on its own traffic, and keeps it there.
            That drafter holds counts of the answers' text.
        learn_share: The most of its working time that it spends on that, compilation aside. If
            None, an eighth; or a third for the first 256 steps of a drafter that starts at random.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None = None,
        *,
        tree: TreeChoice = "auto",
        policy: Policy | None = None,
        batch_size: int = 1,
        attention: str = "auto",
        keep_features: Sequence[int] = (),
        trace: bool = False,
        grammar_aware: bool = True,
        prefix_cache_bytes: int | None = None,
        kv_cache_bytes: int | None = None,
        rule: Rule | None = None,
        learn: str | os.PathLike[str] | None = None,
        learn_share: float | None = None,
    ) -> None:
        check_batch_size(batch_size)
        if not (rule is None or callable(rule)):
            raise InputError(f"rule cannot be {rule!r}; use a function of logits and a node")
        if not (policy is None or callable(policy)):
            raise InputError(f"policy cannot be {policy!r}; use one such as FixedBudget(15)")
        kept_layers = _checked_layers(target, keep_features)
        drafting = None if tree is None else drafter
        run_self_tests(target, drafting, attention, usual_nodes(drafting and tree))
        self._kept_layers, self._learner = kept_layers, None
        if learn is not None:
            from ddtree_jax.learning.learner import Learner

            self._learner = Learner(learn, target, drafter, tree, learn_share)
            drafter = self._learner.serving
        self._models = models = Models.of(target, drafter, tree, attention)
        target, self._given_policy = models.target, policy
        self._policy = policy or default_policy(models.drafter, models.shape)
        self._aware, self._traces, self._has_rule = grammar_aware, trace, rule is not None
        layers = self._kept_layers + (self._learner.layers if self._learner else ())
        pages: Any = one_page_of_each(target, models.drafter, layers)
        if successor := self._learner and self._learner.successor:
            pages = pages, one_page_of_each(target, successor, ()).caches.drafter_cache
        layout, kept = layout_for(target, pages, batch_size, kv_cache_bytes, prefix_cache_bytes)
        self._allocator = PageAllocator(layout)
        # For each row its conversation's last prompt and answer, and a few shared prompts.
        self._prefixes = PrefixCache(self._allocator, 2 * batch_size + 2, kept)
        self._scheduler = Scheduler(self._allocator, self._prefixes, batch_size, target.backend)
        self._runner = Runner(layout, layers, grammar_aware, rule)
        self._runner.use(target, models.drafter, models.shape)
        self._warmer = Warmer(self._runner, layout, batch_size, target.backend)
        self._planners: dict[Load, Planner] = {}
        self._in_flight: dict[int, InFlight] = {}
        self._tickets = itertools.count()
        self._decode_seconds = self._round_seconds = 0.0
        self._updates: list[Update] = []
        self._warned_of_thinking = self._has_new_requests = False

    @property
    def target(self) -> Target:
        """The target in use. `update` changes it."""
        return self._models.given_target

    @property
    def drafter(self) -> Drafter | None:
        """The drafter in use. `update` changes it, and so does learning."""
        return self._models.given_drafter

    @property
    def learns(self) -> bool:
        return self._learner is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("target", "drafter"):
            raise AttributeError(f"an engine's {name} cannot be set; call update({name}=...)")
        super().__setattr__(name, value)

    @property
    def unfinished(self) -> int:
        """How many requests have yet to get their last update."""
        return len(self._in_flight) + sum(update.reply is not None for update in self._updates)

    @property
    def compile_seconds(self) -> float:
        """The time that it has spent compiling, which no reply's timings include."""
        return self._runner.compile_seconds

    @property
    def decode_seconds(self) -> float:
        """The time that it has spent in rounds: no prefill, and no compilation."""
        return self._decode_seconds

    @property
    def round_seconds(self) -> float:
        """The time of one round in the last step that had any; 0 before that."""
        return self._round_seconds

    def warm_up(self, most_rows: int = MAX_BATCH_SIZE) -> None:
        """Settles on a few programs that serve any request, and compiles those for `most_rows`.

        Call it before the first request. With a built-in policy, none then waits for the compiler.
        """
        if self._learner:
            self._learner.warm_up()
            if self._learner.successor:
                self._use(self._models.with_learnt(self._learner.successor))
                self._warmer.for_any_request(self._models, self._planner(), most_rows)
                self._follow_learner()
        self._warmer.for_any_request(self._models, self._planner(), most_rows)

    def update(self, *, target: Target | None = None, drafter: Drafter | None = None) -> None:
        """Takes new weights of the same shapes, from the next round on. Nothing is compiled.

        The caches are emptied. Running requests keep their tokens so far, and are prefilled again,
        so their further tokens are the new target's. If it refuses the weights, nothing changes.
        """
        if drafter is not None and (self._learner or self.drafter is None):
            why = "learns its own" if self._learner else "was made with no"
            raise InputError(f"this engine {why} drafter; make a new Engine for another")
        if target is not None or drafter is not None:
            self._use(self._models.with_weights(target, drafter))
        if target is not None and self._learner:
            self._learner.change_target(target)

    def _use(self, models: Models) -> None:
        if not models.shares_programs_with(self._models):
            self._policy = self._given_policy or default_policy(models.drafter, models.shape)
            self._planners.clear()
        self._models = models
        self._scheduler.drop_caches()
        self._runner.use(models.target, models.drafter, models.shape)

    def learn_step(self) -> bool:
        """Does one short piece of learning, beyond its share. Returns whether there was any to do.

        Call it while the engine has no requests, as the server does.
        """
        has_learnt = bool(self._learner and self._learner.step())
        self._follow_learner()
        return has_learnt

    def finish_learning(self) -> None:
        """Tries what has been learnt since the last trial, and saves it if it is better."""
        if self._learner:
            self._learner.finish()
            self._follow_learner()

    def _follow_learner(self) -> None:
        if self._learner and self._learner.serving is not self.drafter:
            self._use(self._models.with_learnt(self._learner.serving))

    def submit(self, request: Request | Prompt | Job) -> int:
        """Queues a request, and returns its ticket. A bad one fails alone, in the next step."""
        job = request if isinstance(request, Job) else None
        asked = request.request if isinstance(request, Job) else request
        asked = asked if isinstance(asked, Request) else Request(asked)
        ticket, target, error = next(self._tickets), self._models.target, None
        try:
            job = job or prepare(target, asked)
            self._check_room(job)
            steering = job.steering if isinstance(job, ClientJob) else steering_for(target, job)
        except InputError as refusal:
            job, steering, error = Job(asked, (), 0, (), ()), None, str(refusal)
        lossy = not error and (self._has_rule or asked.lossy)
        shape = name_in_use(self._models.shape, not error and asked.temperature > 0 and not lossy)
        answer = InFlight(ticket, job, target.tokenizer, shape, self._runner.now(), steering, lossy)
        if error:
            answer.fail(error, refused=True)
            self._report(answer)
        else:
            self._warn_of_thinking(asked)
            self._in_flight[ticket], self._has_new_requests = answer, True
            self._scheduler.add(answer)
            self._runner.stages = self._runner.stages.joined(stages_of([asked]))
            if job.size > self._runner.capacity:
                self._runner.capacity = capacity_for(job.size)
        return ticket

    def cancel(self, ticket: int) -> None:
        """Ends a request with the tokens that it has. Does nothing if it has ended already."""
        if answer := self._in_flight.get(ticket):
            answer.finish_reason = "cancelled"
            self._scheduler.remove(answer)
            self._report(answer)

    def step(self, max_rounds: int = 8) -> list[Update]:
        """Fills the free rows, then decodes for up to `max_rounds`, or until an answer ends."""
        if self._learner:  # It comes first, so that no finished token waits for it.
            self._learner.spend()
            self._follow_learner()
        if self._has_new_requests and self._warmer.follows_requests:
            guided = [self._traces or bool(each.steering) for each in self._in_flight.values()]
            self._warmer.for_requests(self._models, self._planner(), guided)
        self._has_new_requests = False
        started = self._runner.now()
        was_idle, chunks = not self._scheduler.decoding, CHUNKS_IN_A_STEP
        while chunks and (step := self._scheduler.next_prefill(chunks)):
            self._prefill(step)
            chunks -= step.turns
        # First tokens go out before any round is compiled or run.
        if max_rounds > 0 and self._scheduler.decoding and not (was_idle and self._updates):
            is_filling = not chunks and self._scheduler.can_prefill
            self._decode(1 if is_filling else min(max_rounds, MOST_ROUNDS))
        if self._learner:
            self._learner.earn(self._runner.now() - started)
        if not self._in_flight:
            for planner in self._planners.values():
                planner.save()
        updates, self._updates = self._updates, []
        return updates

    def _check_room(self, job: Job) -> None:
        if not (layout := self._allocator.layout).holds(job.size):
            raise InputError(
                f"a prompt and a limit of {job.size} tokens need "
                f"{layout.bytes_for(job.size) / 2**30:.3g} GiB of KV cache, which does not fit in "
                "memory; use a shorter prompt or fewer new tokens, or raise kv_cache_bytes"
            )

    def _prefill(self, step: Step) -> None:
        if step.live:
            self._copy_pages()
            self._follow(step, self._runner.prefill(step).sequences)
            for _, answer in step.live if self._traces else ():
                answer.trace_plain_step()
            self._close(step)

    def _decode(self, max_rounds: int) -> None:
        scheduler, planner, plan = self._scheduler, self._planner(), Plan()
        is_guided = self._traces or any(answer.steering for answer in scheduler.decoding)
        buckets = self._warmer.buckets
        rows = scheduler.rows_among(buckets.guided if is_guided else buckets.drafted)
        if planner:
            plan = planner.plan(len(scheduler.decoding), rows * self._allocator.layout.shards)
        if not (is_guided or plan.budget):
            rows = scheduler.rows_among(buckets.plain)
        step = scheduler.next_decode(rows, min(max_rounds, plan.most_rounds), plan.budget + 1)
        if not step.live:
            return
        earlier = {answer: len(answer.rounds) for _, answer in step.live}
        started, compiled = self._runner.now(), self.compile_seconds
        self._copy_pages()
        plan = self._run_rounds(step, plan, is_guided)
        seconds = self._runner.now() - started
        new = (zip(x.rounds[n:], x.budgets[n:], strict=True) for x, n in earlier.items())
        rounds = [list(filter(None, each)) for each in itertools.zip_longest(*new)]
        self._decode_seconds += seconds
        self._round_seconds = seconds / max(len(rounds), 1)
        if planner:  # The first call of a program is several times slower than the rest.
            is_typical = self.compile_seconds == compiled
            planner.observe(plan, len(step.rows), rounds, seconds if is_typical else None)
        self._close(step)

    def _run_rounds(self, step: Step, plan: Plan, is_guided: bool) -> Plan:
        """Runs the step's rounds in one call, or one by one if grammars or traces need the host."""
        shape, sizing = self._models.shape_at(plan.budget), plan.sizing
        # The call ends once fewer than `least` rows are running. Where an idle row costs nothing, a
        # sixteenth of the rows may finish first, so that new prompts are prefilled in groups.
        least = len(step.live) - len(step.live) // 16 * self._models.target.backend.has_free_tokens
        if not is_guided:
            sequences, sizing = self._runner.rounds(step, shape, sizing, least)
            self._follow(step, sequences)
        for _ in range(is_guided * (1 if self._traces else step.turns)):
            outcome, *seen = self._runner.one_round(step, shape, sizing)
            self._follow(step, outcome.sequences)
            sizing = sizing and outcome.sizing
            for row, answer in step.live if self._traces else ():
                answer.trace(*row_of(seen, row))
            step = step._replace(rows=[x if x and not x.finish_reason else None for x in step.rows])
            if len(step.live) < least or not any(answer.steering for _, answer in step.live):
                break
        return Plan(plan.budget, sizing)

    def _copy_pages(self) -> None:
        """Copies the shared pages that a step is about to write."""
        self._runner.copy(self._allocator.copies)
        self._allocator.copies.clear()

    def _follow(self, step: Step, sequences: Sequences) -> None:
        now = self._runner.now()
        for row, answer in step.live:
            answer.follow(sequences, row, now)

    def _close(self, step: Step) -> None:
        """Reports what a step has added, while its pages are still held, and then lets them go."""
        for _, answer in step.live:
            if answer.is_prefilled:
                answer.score(functools.partial(self._runner.scores, answer))
                self._report(answer, self._last_features(answer) if answer.finish_reason else None)
        self._scheduler.advance(step)

    def _last_features(self, answer: InFlight) -> np.ndarray | None:
        """Lets the learner read a finished answer, and returns the features that its reply gets."""
        count, features = len(self._kept_layers), functools.partial(self._runner.features, answer)
        if self._learner and not (answer.error or answer.lossy):
            self._learner.observe(answer, lambda *span: features(*span)[:, count:])
        return features(0, answer.length)[:, :count] if count else None

    def _planner(self) -> Planner | None:
        target, drafter, shape = self._models.target, self._models.drafter, self._models.shape
        if drafter is None or shape is None:
            return None
        guides = [answer.steering.guide for answer in self._scheduler.decoding if answer.steering]
        # Reasoning is open text, which keeps the shape's own trees.
        aware = self._aware and not all(guide.is_reasoning for guide in guides)
        load: Load = "aware" if aware else "blind" if guides else "free"
        if load not in self._planners:
            self._planners[load] = Planner(target, drafter, shape, self._policy, load)
        return self._planners[load]

    def _report(self, answer: InFlight, features: np.ndarray | None = None) -> None:
        self._updates.append(answer.update(self._models.target.attention, features))
        if answer.finish_reason:
            self._in_flight.pop(answer.ticket, None)

    def _warn_of_thinking(self, request: Request) -> None:
        drafter = self._models.drafter
        mismatch = drafter and request.thinking and not drafter.metadata.thinking
        if mismatch and not self._warned_of_thinking:
            self._warned_of_thinking = True
            log.warning(
                "thinking is on, and the drafter is not known to be trained with it; the output "
                "stays exact, but acceptance may fall by more than half"
            )
