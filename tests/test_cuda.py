import warnings

import pytest
import torch
from tiny import greedy, overfit, random_drafter, random_ids, save_target, text

from ddtree import generate
from target import Target

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPT = random_ids(12)


def trained(folder, family, dtype, compile=False):
    target = Target.from_pretrained(save_target(folder, family), "cuda", dtype, compile)
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    answer = greedy(target, PROMPT, 40)
    return target, overfit(random_drafter(target, selector_rank=4), PROMPT, answer), answer


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_text_equals_generate(family, compile, tmp_path):
    target, drafter, answer = trained(tmp_path, family, "float32", compile)
    for _ in range(3):  # graphs are warmed up, then recorded, then replayed
        rounds = list(generate(target, drafter, PROMPT, 40, tree_budget=16))
        assert text(rounds) == answer and len(rounds) < 20


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_in_bf16_every_token_is_the_best_or_nearly_tied_with_it(family, tmp_path):
    target, drafter, _ = trained(tmp_path, family, "bfloat16")
    tokens = text(generate(target, drafter, PROMPT, 40))
    logits = target.model(torch.tensor([PROMPT + tokens], device="cuda")).logits[0, len(PROMPT) - 1 : -1].float()
    assert (logits.amax(-1) - logits[range(40), tokens]).max() < 0.25


def test_a_compiled_round_waits_for_the_gpu_twice(tmp_path):
    target, drafter, _ = trained(tmp_path, "qwen3_5", "float32", compile=True)
    for _ in range(2):
        list(generate(target, drafter, PROMPT, 40, tree_budget=16))
    rounds = generate(target, drafter, PROMPT, 40, tree_budget=16)
    next(rounds), next(rounds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        next(rounds)
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("synchronizing" in str(warning.message) for warning in caught) <= 2
