import warnings

import pytest
import torch
from scripts import TINY, log, run
from tiny import greedy, overfit, random_drafter, random_ids, save_target, text

from ddtree import generate
from evaluation.replay import write_answers
from target import Target

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPT = random_ids(12)


def trained(folder, family, dtype, **options):
    target = Target.from_pretrained(save_target(folder, family), "cuda", dtype, **options)
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    answer = greedy(target, PROMPT, 40)
    return target, overfit(random_drafter(target, selector_rank=4), PROMPT, answer), answer


@pytest.mark.parametrize("options", [dict(graphs=False), {}, dict(compile=True)], ids=["eager", "graphs", "compile"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_text_equals_generate(family, options, tmp_path, capsys):
    target, drafter, answer = trained(tmp_path, family, "float32", **options)
    for _ in range(2):  # the second text only replays
        rounds = list(generate(target, drafter, PROMPT, 40, tree_budget=16))
        assert text(rounds) == answer and len(rounds) < 20
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_a_layer_that_waits_for_the_gpu_is_run_eagerly(tmp_path, capsys):
    target, drafter, answer = trained(tmp_path, "qwen3", "float32")
    mlp = target.body.layers[0].mlp
    mlp.act_fn.forward = lambda x: torch.nn.functional.silu(x) if x.isfinite().all() else None
    assert text(generate(target, drafter, PROMPT, 40, tree_budget=16)) == answer
    assert "a layer waits for the GPU" in capsys.readouterr().err


def test_the_gpu_still_samples_and_trains_after_a_recording_breaks_off(tmp_path, capsys):
    target, drafter, answer = trained(tmp_path, "qwen3", "float32")

    def forward(x):
        if torch.cuda.is_current_stream_capturing():  # so the warm-up cannot see it
            x.sum().item()
        return torch.nn.functional.silu(x)

    target.body.layers[0].mlp.act_fn.forward = forward
    assert text(generate(target, drafter, PROMPT, 40, tree_budget=16)) == answer
    assert "recording failed" in capsys.readouterr().err
    assert len(text(generate(target, drafter, PROMPT, 8, temperature=1.0))) == 8
    assert overfit(drafter, PROMPT, answer, steps=2).fc.weight.isfinite().all()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_in_bf16_every_token_is_the_best_or_nearly_tied_with_it(family, tmp_path):
    target, drafter, _ = trained(tmp_path, family, "bfloat16")
    tokens = text(generate(target, drafter, PROMPT, 40))
    logits = target.model(torch.tensor([PROMPT + tokens], device="cuda")).logits[0, len(PROMPT) - 1 : -1].float()
    assert (logits.amax(-1) - logits[range(40), tokens]).max() < 0.25


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "qwen3_moe"])
def test_a_batch_writes_what_generate_writes(family, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family), "cuda", "float32")
    prompts = [random_ids(length, seed=length) for length in (3, 12, 245)]  # the last one outgrows its first graph
    assert write_answers(target, prompts, 20) == [greedy(target, prompt, 20) for prompt in prompts]


def test_a_run_writes_its_data_and_learns_it(tmp_path):
    settings = TINY | dict(device="cuda", dtype="auto", kl_weight=0.15, cap_weight=0.1, noise_start=0.05, max_iters=20)
    folder, out = save_target(tmp_path / "target", "qwen3"), tmp_path / "out"
    run("train.py", **settings, target=folder, out_dir=out, conversations=12, max_new_tokens=16)
    assert log(out)[-1]["held_out_loss"] < log(out)[0]["held_out_loss"]


def test_a_round_waits_for_the_gpu_twice(tmp_path):
    target, drafter, _ = trained(tmp_path, "qwen3_5", "float32")
    for _ in range(2):
        list(generate(target, drafter, PROMPT, 40, tree_budget=16))
    rounds = generate(target, drafter, PROMPT, 40, tree_budget=16)
    next(rounds), next(rounds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        next(rounds)
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2
