import math
import random
from types import SimpleNamespace

import pytest
import torch

from ddtree import Node
from evaluation.scores import acceptance_by_depth, loops, paired_difference, tau, tau_interval
from extensions.budget import best_prefix, pass_costs
from extensions.lookup import MEMORY, ORDERS, Lookup
from extensions.muon import Muon
from extensions.selector import Selector
from model import Slots


@pytest.mark.parametrize("seed", range(5))
def test_lookup_finds_what_a_scan_of_the_text_finds(seed):
    rng = random.Random(seed)
    tokens, path = rng.choices(range(3), k=200), rng.choices(range(3), k=seed)
    lookup = Lookup(tokens[:50])
    lookup.extend(tokens[50:])
    for i, order in enumerate(ORDERS):
        shares = lookup.boosts(tuple(path), torch.eye(len(ORDERS))[i].tolist())  # a weight on this order alone
        tail = (tokens + path)[-order:]
        followers = [tokens[at] for at in range(order, 200) if tokens[at - order : at] == tail][-MEMORY:]
        for token in range(3):
            assert shares.get(token, 0) == pytest.approx(followers.count(token) / (len(followers) + 1))


def test_a_long_repeat_beats_the_drafter_and_the_children_stay_a_distribution():
    lookup, drafted = Lookup([*range(30), *range(12)]), [(50, math.log(0.5)), (51, math.log(0.3))]
    children = list(lookup.rank((), drafted))
    assert [token for token, _ in children] == [12, 50, 51] and sum(math.exp(score) for _, score in children) <= 1
    assert next(lookup.rank(tuple(range(12, 25)), []))[0] == 25  # past any block
    assert lookup.rank((99,), drafted) == drafted


def nodes(probabilities):
    return (Node(token, 1, 0, probability) for token, probability in enumerate(probabilities))


@pytest.mark.parametrize("seed", range(20))
def test_the_budget_has_the_most_expected_tokens_a_second(seed):
    rng = random.Random(seed)
    probabilities = sorted((rng.random() ** 4 for _ in range(40)), reverse=True)
    costs = dict(zip((0, 3, 7, 16, 32), sorted(1 + 4 * rng.random() ** 2 for _ in range(5)), strict=True))
    best = max(costs, key=lambda size: (1 + sum(probabilities[:size])) / (0.2 + costs[size] + 5e-5 * size))
    assert best_prefix(nodes(probabilities), costs, 0.2) == list(nodes(probabilities[:best]))


def test_the_time_to_grow_a_node_counts_as_a_cost():
    def size_taken(seconds):
        return len(best_prefix(nodes([0.1] * 16 + [0.001] * 112), dict.fromkeys((0, 16, 128), seconds), 0.1 * seconds))

    assert (size_taken(1.0), size_taken(0.01)) == (128, 16)


@pytest.mark.parametrize("disturbed", range(8))
@pytest.mark.parametrize("delay", [0.5, 50])
def test_one_disturbed_pass_neither_ends_the_timing_nor_makes_a_size_dearer_than_the_next(
    disturbed, delay, monkeypatch
):
    true, passes = {0: 1.0, 2: 1.125, 5: 1.25, 8: 1.375, 11: 3.0}, []

    def verify(tokens, *_):
        passes.append(true[len(tokens) - 1] + delay * (len(passes) == disturbed))
        return torch.zeros(1, 1), None

    monkeypatch.setattr("extensions.budget.time", SimpleNamespace(perf_counter=lambda: sum(passes)))
    config = SimpleNamespace(vocab_size=9)
    costs = pass_costs(
        SimpleNamespace(
            verify=verify, config=config, decoder=torch.nn.Module(), has_fixed_shapes=False, padded_size=int
        ),
        5,
    )
    assert list(costs) == list(true) and (costs[0], costs[11]) == (1.0, 3.0)
    assert list(costs.values()) == sorted(costs.values()) and sum(costs[size] != true[size] for size in true) <= 1
    assert len(passes) <= len(true) + 6


def test_muon_agrees_with_pytorchs():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(12, 8)) for _ in range(2))
    reference = torch.optim.Muon([theirs], 0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon([ours], 0.1, 0.1, torch.float32)
    for _ in range(3):
        ours.grad = torch.randn(12, 8)
        theirs.grad = ours.grad.clone()
        optimizer.step(), reference.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)


def test_muon_with_fewer_steps_makes_updates_of_the_same_size():
    weight = torch.nn.Parameter(torch.zeros(12, 8))
    weight.grad = torch.randn(12, 1) * torch.randn(8)
    Muon([weight], 0.1, 0.0, torch.float32, steps=3).step()
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2 * 0.1, 1e-4) and (weight * weight.grad).sum() < 0


def test_a_soft_selector_learns_the_teachers_share_of_each_candidate():
    torch.manual_seed(0)
    selector = Selector(SimpleNamespace(hidden_size=8, vocab_size=6, selector_rank=3, selector_top_k=6))
    hidden, log_q, teacher = torch.randn(2, 3, 8), torch.randn(2, 3, 6).log_softmax(-1), torch.randn(2, 3, 6)
    previous = torch.randint(6, (2, 3))
    query = selector.predecessor_codebook[previous] * selector.hidden_projection(hidden)
    scores = log_q + query @ selector.successor_codebook.T
    expected = torch.nn.functional.cross_entropy(scores.mT, teacher.softmax(-1).mT, reduction="none")
    rows = torch.arange(6).view(2, 3)
    slots = Slots(hidden, log_q, log_q, teacher.argmax(-1), teacher.flatten(0, 1), rows, previous, head=None)
    loss = selector.loss(slots, selector.predecessors(previous), selector.successors, soft=True)
    torch.testing.assert_close(loss, expected)


def test_scores():
    assert tau([[1, 3], [1, 2, 3]]) == 2 and acceptance_by_depth([[1, 3, 1], [1, 2, 3]]) == [0.75, 0.5]
    assert loops([1, 2, 3] * 20) and not loops(list(range(60)))
    first = [[1 + i % 5] * 10 for i in range(30)]  # prompts differ far more than the drafters do
    second = [[*rounds[:-1], rounds[-1] + 1 + i % 2] for i, rounds in enumerate(first)]
    difference, low, high = paired_difference(first, second)
    assert difference == pytest.approx(0.15) and 0.12 < low < 0.15 < high < 0.18
    assert tau_interval(first) == pytest.approx((2.5, 3.5), abs=0.05)  # 3 ± 1.96 * sqrt(2 / 30)
