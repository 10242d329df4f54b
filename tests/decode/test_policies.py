"""Policies against simulated machines, so that no test reads a clock."""

import numpy as np
import pytest

import ddtree_jax as dd
from ddtree_jax.engine.estimates import Acceptance, Costs
from ddtree_jax.engine.planner import Planner
from ddtree_jax.engine.policies import Situation
from tests import toys

BUDGETS = dd.Adaptive().budgets
GOOD = dict(zip(BUDGETS, (1, 1.9, 2.2, 2.45, 2.65, 2.8, 2.95, 3.1), strict=True))
STRONG = dict(zip(BUDGETS, (1, 3.5, 6.0, 7.9, 8.6, 9.2, 9.7, 10.1), strict=True))
USELESS = dict.fromkeys(BUDGETS, 1.0)


def cpu(rows, budget):
    return 0.05 * (max(1, 0.7 + rows * (budget + 1) / 7) + 0.2 * rows**0.8 * (budget > 0))


def gpu(rows, budget):
    return 0.01 * (max(1, 0.6 + rows * (budget + 1) / 250) + 0.15 * (budget > 0))


def simulate(cost, lengths_at, rows, steps=600, rounds=8, slowness=lambda _: 1):
    """The budgets chosen and the tokens per second, from a cold start and with noisy timings."""
    random, policy, chosen, tokens, seconds = np.random.default_rng(0), dd.Adaptive(), [], 0, 0
    costs, acceptance = Costs(6 if cost is cpu else 200), Acceptance(15)
    for step in range(steps):
        budget = policy(Situation(rows, rows, step, costs, acceptance))
        lengths = 1 + random.poisson(lengths_at(step)[budget] - 1, rows * rounds)
        timed = cost(rows, budget) * slowness(step) * random.lognormal(0, 0.1)
        costs = costs.after(rows, budget, timed)
        acceptance = acceptance.after(budget, lengths.tolist(), rounds)
        chosen.append(budget)
        tokens, seconds = tokens + lengths.sum(), seconds + rounds * cost(rows, budget)
    return chosen, tokens / seconds


@pytest.mark.parametrize("rows", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("lengths", [GOOD, STRONG, USELESS], ids=["good", "strong", "useless"])
@pytest.mark.parametrize("cost", [cpu, gpu])
def test_the_adaptive_policy_nears_the_best_fixed_budget(cost, lengths, rows):
    best = max(rows * lengths[budget] / cost(rows, budget) for budget in BUDGETS)
    assert simulate(cost, lambda _: lengths, rows)[1] > 0.95 * best


@pytest.mark.parametrize("spells", [(2, 1), (1, 2), (2, 1, 1.5, 1, 2, 1)])
@pytest.mark.parametrize("lengths", [GOOD, STRONG], ids=["good", "strong"])
def test_a_drift_in_the_machines_speed_does_not_mislead_it(lengths, spells):
    def slowness(step):
        return spells[min(step // 50, len(spells) - 1)]

    best = max(lengths[budget] / cpu(1, budget) for budget in BUDGETS)
    assert simulate(cpu, lambda _: lengths, 1, slowness=slowness)[1] > 0.95 * best


def test_a_table_from_a_slower_day_keeps_its_proportions():
    costs = Costs(6, {(1, 3): (0.4,) * 9, (1, 7): (0.5,) * 9, (2, 3): (0.6,)})
    for _ in range(9):
        costs = costs.after(1, 3, 0.2)
    assert [costs.seconds(*key) for key in costs.timings] == pytest.approx([0.2, 0.25, 0.6])


def test_a_budget_that_was_misjudged_gets_its_own_cost_and_changes_no_other():
    costs = Costs(6, {(1, 3): (0.4,) * 9, (1, 7): (0.3,) * 9}).after(1, 3, 0.4)
    for _ in range(20):
        costs = costs.after(1, 7, 0.5)
    assert (costs.seconds(1, 3), costs.seconds(1, 7)) == (0.4, 0.5)


def test_one_good_trial_corrects_a_rival_that_was_thought_slow():
    costs = Costs(6, {(1, 3): (0.4,) * 9, (1, 7): (0.9,) * 9}).after(1, 3, 0.4)
    assert costs.after(1, 7, 0.5).seconds(1, 7) == 0.5


def test_speculation_comes_back_when_the_drafter_does():
    chosen, _ = simulate(cpu, lambda step: USELESS if step < 300 else GOOD, rows=1)
    assert np.mean(np.array(chosen[:300]) > 0) < 0.06
    assert np.mean(np.array(chosen[400:]) > 0) > 0.9


def test_timings_from_a_fast_spell_do_not_keep_a_useless_drafter_running():
    costs = Costs(4).after(1, 3, 0.03).after(1, 0, 0.04)
    useless, good = (Acceptance(7).after(3, [length] * 40, 40) for length in (1, 2))
    assert dd.Adaptive()(Situation(1, 1, 0, costs, useless)) == 0
    assert dd.Adaptive()(Situation(1, 1, 0, costs, good)) > 0


@pytest.mark.parametrize(("threshold", "live", "budget"), [(4, 4, 7), (4, 5, 0), (0, 500, 7)])
def test_the_threshold_rule(threshold, live, budget):
    policy = dd.BatchThreshold(threshold, dd.FixedBudget(7))
    assert policy(Situation(live, 512, 0, Costs(6), Acceptance(7))) == budget


def test_a_cost_table_survives_its_file_and_a_damaged_one_is_refused(tmp_path):
    costs = Costs(6).after(1, 3, 0.2).after(1, 3, 9.0).after(1, 3, 0.1).after(4, 0, 0.3)
    costs.save(path := tmp_path / "costs.json")
    assert Costs.load(path) == costs
    assert costs.seconds(1, 3) == 0.2
    path.write_text(path.read_text().replace("0.3", "0"))
    with pytest.raises(dd.InputError, match="not a cost table"):
        Costs.load(path)


def test_the_slow_first_round_of_a_program_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("DDTREE_CACHE", str(tmp_path))
    planner = Planner(*toys.pair(), dd.BestFirst(), lambda situation: 3 + situation.steps)
    assert planner.plan(1, 1, 8) == (3, 1)
    planner.observe(1, 3, [2], 1, seconds=9.0)
    assert planner.plan(1, 1, 8) == (3, 2)
    planner.observe(1, 3, [2] * 2, 2, seconds=0.5)
    assert planner.costs.timings == {(1, 3): (0.25,)}


def test_a_change_of_budget_is_tried_briefly(tmp_path, monkeypatch):
    monkeypatch.setenv("DDTREE_CACHE", str(tmp_path))
    planner = Planner(*toys.pair(), dd.BestFirst(), lambda s: [0, 3, 0, 0, 3, 3][s.steps])
    planner.costs = planner.costs.after(4, 0, 1.0).after(4, 3, 1.0)
    plans = []
    for _ in range(7):
        plans.append(planner.plan(4, 4, 4))
        planner.observe(4, plans[-1][0], [], plans[-1][1], seconds=1.0)
    # The choice that was made twice stands for eight rounds.
    assert plans == [(0, 1), (3, 1), (0, 1), (0, 4), (0, 4), (3, 1), (3, 4)]
