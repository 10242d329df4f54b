"""Policies against simulated machines, so that no test reads a clock."""

import json

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.decode.sizing import Acceptance
from ddtree_jax.engine.costs import Costs, Work
from ddtree_jax.engine.planner import Planner
from ddtree_jax.engine.policies import AtMost, Situation
from tests import cases, toys

# The mean drafts that a row has verified, and has accepted.
GOOD, POOR, USELESS = (4, 1.8), (1.5, 0.5), (0.1, 0.0)


def cpu(work):
    return 0.05 * (1 + 0.12 * work.tokens + (0.3 + 0.3 * work.drafted) * (work.drafted > 0))


def lookup(work):
    return 0.01 * (1 + 0.02 * work.tokens + 0.08 * (work.drafted > 0))


def gpu(work):
    return 0.01 * (max(1, 0.6 + work.bucket / 250) + 0.15 * (work.drafted > 0) + 0 * work.tokens)


def experts(work):
    return 0.02 * (1 + 3 * (1 - 0.75**work.tokens))


def first_guess(machine):
    return Costs.guess(200, False) if machine is gpu else Costs.guess(9, True)


def simulate(machine, drafter_at, rows, steps=400, slowness=lambda _: 1):
    """The budgets chosen and the tokens per second, from a cold start and with noisy timings."""
    random, chosen, tokens, seconds = np.random.default_rng(0), [], 0, 0
    planner = Planner(*toys.pair(), dd.BestFirst(), dd.Adaptive(15))
    planner.costs = first_guess(machine)
    for step in range(steps):
        plan = planner.plan(rows, rows)
        chosen.append(plan.budget)
        size = (min(8, plan.most_rounds), rows)
        nodes, accepted = (
            random.poisson(mean * (plan.budget > 0), size) for mean in drafter_at(step)
        )
        bucket = plan.sizing.tokens if plan.sizing else rows
        spent = machine(Work(rows, rows + nodes.sum(1), bucket, rows * (plan.budget > 0))).sum()
        if plan.sizing:
            seen = plan.sizing.acceptance.after_drafts(size[0], accepted.mean(), nodes.mean())
            plan = plan._replace(sizing=plan.sizing.replace(acceptance=seen))
        rounds = np.stack([1 + accepted, nodes], -1).tolist()
        planner.observe(plan, rows, rounds, spent * slowness(step) * random.lognormal(0, 0.08))
        tokens, seconds = tokens + (1 + accepted).sum(), seconds + spent
    return np.array(chosen), tokens / seconds


def best_speed(machine, drafter, rows):
    situation = Situation(rows, rows, 0, first_guess(machine), Acceptance.empty(), 15)
    sized = situation.work(AtMost(15))._replace(tokens=rows * (1 + drafter[0]))
    return rows * max(1 / machine(situation.work(0)), (1 + drafter[1]) / machine(sized))


@pytest.mark.parametrize("rows", [1, 4, 32, 256])
@pytest.mark.parametrize("drafter", [GOOD, POOR, USELESS], ids=["good", "poor", "useless"])
@pytest.mark.parametrize("machine", [cpu, gpu])
def test_the_default_drafts_just_where_that_is_faster(machine, drafter, rows):
    assert simulate(machine, lambda _: drafter, rows)[1] > 0.97 * best_speed(machine, drafter, rows)


@pytest.mark.parametrize("spells", [(2, 1), (1, 2), (2, 1, 1.5, 1, 2, 1)])
@pytest.mark.parametrize("drafter", [GOOD, USELESS], ids=["good", "useless"])
def test_a_drift_in_the_machines_speed_does_not_mislead_it(drafter, spells):
    def slowness(step):
        return spells[min(step // 50, len(spells) - 1)]

    speed = simulate(cpu, lambda _: drafter, 1, slowness=slowness)[1]
    assert speed > 0.96 * best_speed(cpu, drafter, 1)


def test_speculation_follows_the_drafter_as_it_fails_and_comes_back():
    chosen, _ = simulate(cpu, lambda step: USELESS if 100 <= step < 500 else GOOD, 1, steps=800)
    assert np.mean(chosen[:100] > 0) > 0.9
    assert (
        np.mean(chosen[150:500] > 0) < 0.1
    )  # Such a step has only two rounds, so that is 3% of them.
    assert np.mean(chosen[700:] > 0) > 0.9


def test_a_cheap_drafter_is_not_given_up_after_a_poor_start_or_one_poor_answer():
    answers = [0.0, 0.5, 0.06, 0.5, 0.06, 0.5]  # The first is only a few rounds.
    chosen, _ = simulate(lookup, lambda step: (2, answers[(step + 12) // 16]), 1, steps=84)
    assert np.mean(chosen > 0) > 0.9


@pytest.mark.parametrize("machine", [cpu, experts])
def test_the_curve_is_learnt_from_noisy_calls_whatever_was_guessed(machine):
    random, costs = np.random.default_rng(0), first_guess(machine)
    for call in range(300):
        work = Work(1, 1 + random.poisson(random.uniform(0, 8), 8), 16, 1)
        stall = 5 if call % 50 == 9 else 1
        costs = costs.after(work, machine(work).sum() * stall * random.lognormal(0, 0.05))
    work = Work(1, np.array([2, 4, 8]), 16, 1)
    found, wanted = costs.of(work), machine(work)
    np.testing.assert_allclose(found / found[0], wanted / wanted[0], rtol=0.08)


@pytest.mark.parametrize(("threshold", "live", "budget"), [(4, 4, 7), (4, 5, 0), (0, 500, 7)])
def test_the_threshold_rule(threshold, live, budget):
    policy = dd.BatchThreshold(threshold, dd.FixedBudget(7))
    assert policy(Situation(live, 512, 0, first_guess(cpu), Acceptance.empty(), 15)) == budget


@pytest.mark.parametrize("nodes", [0, -1, 2000, 1.5, (0, 3, 7)], ids=str)
def test_a_limit_that_cannot_be_is_refused(nodes):
    with pytest.raises(dd.InputError, match="max_nodes cannot be"):
        dd.Adaptive(nodes)


def test_a_cost_table_survives_its_file_and_a_damaged_one_is_refused(tmp_path):
    costs = first_guess(cpu).after(Work(1, np.full(8, 4), 4, 1), 1.6)
    costs.save(path := tmp_path / "costs.json")
    assert Costs.load(path).seconds(1, 3) == pytest.approx(0.2)
    np.testing.assert_array_equal(Costs.load(path).covariance, costs.covariance)
    table = json.loads(path.read_text())
    for change in (
        {"mean": [1.0]},
        {"mean": [0.0] * len(costs.mean)},
        {"covariance": 3},
        {"version": 3},
    ):
        path.write_text(json.dumps(table | change))
        with pytest.raises(dd.InputError, match="not a cost table"):
            Costs.load(path)


def test_a_table_of_format_1_keeps_its_timings():
    path = cases.FIXTURES / "stored/costs.json"
    for entry in json.loads(path.read_text())["timings"]:
        found = Costs.load(path).seconds(entry["rows"], entry["budget"])
        assert found == pytest.approx(np.median(entry["seconds"]), rel=0.2)


def test_a_mixture_of_experts_is_not_taken_for_a_costly_drafter():
    """Its first nodes cost far more than its later ones, and this drafter costs nothing."""
    random, costs = np.random.default_rng(0), Costs.guess(9, True).with_drafter(0)
    for step in range(80):
        drafts = step % 8 > 0
        tokens = 1 + drafts * random.choice([0, 0, 0, 1, 1, 2, 4, 20], 8)
        work = Work(1, tokens, 32 if drafts else 1, int(drafts))
        costs = costs.after(work, experts(work).sum() * random.lognormal(0, 0.03))
    for tokens in (1, 2, 3, 5):
        work = Work(1, tokens, 32, 1)
        assert costs.of(work) == pytest.approx(experts(work), rel=0.2)
