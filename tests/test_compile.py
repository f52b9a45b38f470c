"""`compile=True` on a CPU: one layer of each kind is compiled for each shape, and the text is the same."""

import pytest
import torch
from tiny import greedy, overfit, random_drafter, random_ids, save_target, text
from torch._dynamo.testing import CompileCounterWithBackend

from ddtree import generate
from target import Target


@pytest.fixture
def counter(monkeypatch):
    torch._dynamo.reset()
    counter, real_compile = CompileCounterWithBackend("eager"), torch.compile
    whole = dict(backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda code, **options: real_compile(code, **whole, **options))
    return counter


@pytest.mark.parametrize(
    "family, kinds", [("qwen3", 2), ("qwen3_5", 2), ("qwen3_5_moe", 2), ("gemma3_text", 2), ("gpt2", 1)]
)
def test_layers_of_a_kind_share_their_code_and_later_rounds_and_prompts_reuse_it(family, kinds, counter, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu", compile=True)
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    first = random_ids(9)
    drafter = overfit(random_drafter(target, selector_rank=4), first, greedy(target, first, 30), steps=40)

    list(generate(target, drafter, first, 2))  # a tree of the root alone has a size of its own
    assert counter.frame_count == kinds
    for prompt in (first, random_ids(3, seed=1), random_ids(50, seed=2)):
        rounds = list(generate(target, drafter, prompt, 30, tree_budget=16))
        assert text(rounds) == greedy(target, prompt, 30)
        assert prompt != first or len(rounds) < 20
        assert counter.frame_count == 2 * kinds + 2  # and the drafter has a sliding layer and a full one


@pytest.mark.parametrize("budget", [40, "auto"])
def test_an_answer_may_outgrow_a_cache(budget, counter, tmp_path):
    folder = save_target(tmp_path, "llama", max_position_embeddings=2048, num_hidden_layers=2)
    target = Target.from_pretrained(folder, "cpu", compile=True)
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    prompt = random_ids(1010)
    rounds = generate(target, random_drafter(target, shortlist=64), prompt, 30, tree_budget=budget)
    assert text(rounds) == greedy(target, prompt, 30) and counter.frame_count >= 3
