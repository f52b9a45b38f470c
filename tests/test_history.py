"""A prompt does not run again what it shares with the last text, and its logits are those of a fresh start."""

import pytest
import torch
from tiny import greedy, random_drafter, random_ids, save_target, text

from ddtree import generate
from target import Target, history

SYSTEM = random_ids(300)


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5"])
def target(request, tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), request.param), "cpu")


def ran(target, prompt, reuse=10**6):
    """How many tokens went through the target."""
    logits, tapped = target.prefill(prompt, [1], reuse=reuse)
    output = target.model(torch.tensor([prompt]), output_hidden_states=True)
    torch.testing.assert_close(logits, output.logits[0, -1:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(tapped, output.hidden_states[2][0, -len(tapped) :], atol=1e-3, rtol=1e-3)
    return len(tapped)


def verify(target, length, tokens):
    """A root with two children."""
    ancestors = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    target.verify(torch.tensor(tokens), length + torch.tensor([0, 1, 1]), ancestors)


def test_a_chat_pays_for_little_more_than_its_new_tokens(target):
    prompt = SYSTEM + random_ids(20, seed=1)
    assert ran(target, prompt, reuse=0) == 320
    verify(target, 320, [5, 6, 7])
    target.commit([0, 2])
    verify(target, 322, [8, 9, 10])  # never committed
    prompt += [5, 7, 8, 9]
    assert ran(target, prompt) == 2
    assert 1 <= ran(target, prompt) <= 16
    for turn in range(12):  # the template rewrites the end of the last prompt
        prompt = prompt[:-4] + random_ids(24, seed=2 + turn)
        assert 24 <= ran(target, prompt) <= 24 + 16
    assert len(target._history.snapshots) <= history.SNAPSHOTS
    assert 20 <= ran(target, SYSTEM + random_ids(20, seed=20)) <= 48
    assert ran(target, SYSTEM + random_ids(20, seed=21)) == 20
    assert ran(target, SYSTEM, reuse=100) >= 200


@pytest.mark.parametrize("inside", ["commit", "prefill"])
def test_an_interrupted_step_spoils_nothing(target, inside, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ran(target, SYSTEM, reuse=0)
    verify(target, 300, [5, 6, 7])
    layer = target.decoder.recurrent[2] if target.is_recurrent else target.decoder.attention[2]
    step = "commit" if target.is_recurrent else "move" if inside == "commit" else "attend"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layer, step, interrupt)  # the layers before it have gone ahead
        target.commit([0, 2]) if inside == "commit" else target.prefill([*SYSTEM, 5, 7], reuse=300)
    assert 3 <= ran(target, [*SYSTEM, 5, 7, 9]) <= 3 + 16


@pytest.mark.parametrize("selector_rank", [0, 4])
def test_a_second_turn_reuses_the_drafters_context_too_and_drafts_the_same(target, selector_rank, monkeypatch):
    drafter = random_drafter(target, selector_rank=selector_rank, shortlist=64)
    first = text(generate(target, drafter, SYSTEM, 6, tree_budget=8))
    prompt = SYSTEM + first + random_ids(5, seed=1)
    prefilled = []
    run_chain = target.decoder.run_chain
    monkeypatch.setattr(target.decoder, "run_chain", lambda ids, at: prefilled.append(len(ids)) or run_chain(ids, at))
    rounds = list(generate(target, drafter, prompt, 12, tree_budget=8))
    assert sum(prefilled) <= 7 and text(rounds) == greedy(target, prompt, 12)
    context = drafter.cache.entries[..., : len(prompt), :].clone()
    target.prefill([5])
    assert list(generate(target, drafter, prompt, 12, tree_budget=8)) == rounds and sum(prefilled) > len(prompt)
    torch.testing.assert_close(drafter.cache.entries[..., : len(prompt), :], context, atol=1e-3, rtol=1e-3)


def test_nothing_is_reused_across_changed_weights(target):
    ran(target, SYSTEM)
    target.body.layers[0].mlp.up_proj.weight.data[3, 4] += 0.5
    assert ran(target, SYSTEM) == 300


def test_a_compiled_target_follows_its_weights(target):
    target = Target(target.model, compile=True)
    target.prefill(SYSTEM[:9])
    target.body.layers[0].mlp.up_proj.weight.data[3, 4] += 0.5
    assert ran(target, SYSTEM[:9]) == 9
