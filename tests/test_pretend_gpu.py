"""Training, writing and decoding through their CUDA branches, on the pretend GPU."""

import random
from unittest.mock import Mock, patch

import pytest
import torch
from pretend import WrongDevice, pretend_gpu
from scripts import TINY, log, run, state
from tiny import HYBRID, VOCAB, greedy, random_drafter, random_ids, save_target, text
from torch.utils._python_dispatch import TorchDispatchMode

import fast.padded
import model
from common.devices import pick_device
from ddtree import generate
from evaluation.replay import write_answers
from model import Recipe
from target import Target
from target.batch import Batch
from target.sampling import Sampler

PROMPT = random_ids(12)
RUN = TINY | dict(
    device="cuda", dtype="auto", max_new_tokens=10, write_batch_size=3, rows_per_step=1, max_iters=2, kl_weight=0.15,
    cap_weight=0.1, noise_start=0.05, selector_rank=4, shortlist=64, eval_prompts=1, eval_tokens=4,
)  # fmt: skip


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("llama"))


def learn_a_row(folder):
    """The waits of the drafter's passes, forward and backward."""
    with pretend_gpu() as gpu:
        drafter = random_drafter(Target.from_pretrained(folder), selector_rank=4, shortlist=64).train()
        ids, lengths = torch.tensor([random_ids(30)]), torch.tensor([16, 14])  # which a GPU pads into one batch
        states = drafter.target.hidden_states(ids, drafter.config.target_layer_ids, lengths)
        recipe = Recipe(kl_weight=0.15, cap_weight=0.1, noise=0.05, dpace=True, chunk_anchors=8)
        gpu.waits.clear()
        drafter(*states, ids, ids > 0, lengths, recipe=recipe)[0].backward()
    return gpu.waits


def write(folder, jobs):
    with pretend_gpu() as gpu:
        batch, waiting, answers = (
            Batch(Target.from_pretrained(folder, dtype="float32"), 3, 40),
            list(enumerate(jobs)),
            {},
        )
        gpu.waits.clear()
        while waiting or len(batch):
            while waiting and len(batch) < 3:
                key, job = waiting.pop()
                batch.add(key, *job)
            answers.update(batch.step())
    return [answers[key] for key in range(len(jobs))], gpu, batch.steps


def test_a_run_writes_trains_saves_and_resumes(llama, tmp_path, capsys):
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "out"
    prompts.write_text("".join(f'{{"prompt": "Say {number}."}}\n' for number in range(4)))
    with pretend_gpu() as gpu:
        run("train.py", **RUN, target=llama, data=prompts, out_dir=out)
        run("train.py", out_dir=out, init_from="resume", max_iters=3)
    assert "runs on cuda:0, in bfloat16" in capsys.readouterr().err
    assert log(out)[-1]["step"] == 3 and state(out)["fc.weight/weight"].dtype == torch.float32
    assert gpu.waits["train"] <= 2 * (2 + 2 + 1)  # in clipping, for each step of the trial, the run and its resumption
    assert gpu.replays > 0 and set(gpu.cudnn_allowed) == {False}
    assert gpu.empty_cache.call_count >= 2  # after the trial, and after writing


def test_the_drafter_learns_a_row_without_a_wait(hybrid):
    assert learn_a_row(hybrid) == {}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_5"])
def test_graphs_write_what_generate_writes(family, tmp_path, monkeypatch):
    monkeypatch.setattr(fast.padded, "SPAN_STEP", 16)
    rng, folder = random.Random(1), save_target(tmp_path, family)
    jobs = [
        (rng.choices(range(4, VOCAB), k=length), new) for length, new in [(2, 11), (12, 3), (5, 19), (8, 1), (3, 6)]
    ]
    answers, gpu, steps = write(folder, jobs)
    on_cpu = Target.from_pretrained(folder, "cpu")
    assert answers == [greedy(on_cpu, *job) for job in jobs]
    assert gpu.waits["pick_together"] == steps
    assert (gpu.recordings, gpu.replays) == (2, steps)  # a graph for each of two spans


def test_a_gpu_with_no_bf16_gets_fp32(llama):
    with pretend_gpu(bf16=False):
        assert Target.from_pretrained(llama).dtype == torch.float32


@pytest.mark.parametrize(
    "name, fault, message",
    [
        ("send", lambda tensor, device: tensor, "both devices"),
        ("dpace_weights", lambda valid, ce: valid * torch.ones(valid.shape[1]), "both devices"),
        ("add_noise", lambda tapped, *_: tapped.clone().normal_(generator=torch.Generator()), "generator"),
        ("mean", lambda values, weights: values.detach().numpy().mean(), "numpy"),
    ],
)
def test_it_catches_tensors_on_the_wrong_device(llama, monkeypatch, name, fault, message):
    monkeypatch.setattr(model, name, fault)
    with pytest.raises(WrongDevice, match=message):
        learn_a_row(llama)


def test_it_counts_a_planted_wait(llama, monkeypatch):
    monkeypatch.setattr(model, "send", lambda tensor, device: tensor.to(device))
    assert learn_a_row(llama).total() > 10


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_prompts_that_wait_share_a_prefill_and_rows_share_their_picks(request, family, monkeypatch):
    folder = request.getfixturevalue(family)
    jobs = [(random_ids(length, seed=length), 6, 0.9, length) for length in (4, 19, 11)]
    with pretend_gpu():
        alone = Target.from_pretrained(folder, dtype="float32", graphs=False)
        expected = [text(generate(alone, None, prompt, 6, 0.9, seed=seed)) for prompt, _, _, seed in jobs]
    with (
        patch.object(Batch, "_prefill_rows", autospec=True, side_effect=Batch._prefill_rows) as prefill,
        patch.object(Sampler, "apply_rule", autospec=True, side_effect=Sampler.apply_rule) as choose,
    ):
        answers, _, steps = write(folder, jobs)
    assert answers == expected
    assert (prefill.call_count, choose.call_count) == (1, steps)


@pytest.mark.parametrize(
    "family, free_bytes, passes", [("llama", 2**36, 1), ("hybrid", 2**36, 2), ("llama", 2**26, 2), ("llama", 0, 5)]
)
def test_a_prompt_takes_as_few_passes_as_memory_and_deltanet_allow(family, free_bytes, passes, tmp_path):
    sizes = dict(max_position_embeddings=2048)
    if family == "hybrid":
        folder = save_target(tmp_path, "qwen3_5", text_config=HYBRID | sizes)
    else:
        folder = save_target(tmp_path, **sizes)
    prompt = random_ids(1100)
    with pretend_gpu() as gpu:
        on_gpu = Target.from_pretrained(folder, dtype="float32")
        gpu.free_bytes = free_bytes
        with patch.object(on_gpu.decoder, "run_chain", wraps=on_gpu.decoder.run_chain) as run_chain:
            logits = on_gpu.prefill(prompt)[0].cpu()
    expected = Target.from_pretrained(folder, "cpu").model(torch.tensor([prompt])).logits[0, -1:]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    assert run_chain.call_count == passes


class NoCompiler(TorchDispatchMode):
    """On CUDA, torch 2.13 compiles a kernel for a batch of outer products."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled() and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs or {})
        if func is torch.ops.aten.bmm.default and args[0].shape[2] == 1:
            raise RuntimeError("no C compiler")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_nothing_of_ours_needs_a_c_compiler_on_cuda(family, tmp_path):
    folder, ids = save_target(tmp_path, family), torch.tensor([random_ids(30)])
    with NoCompiler():
        with pytest.raises(RuntimeError, match="no C compiler"):
            torch.ones(2, 2, 1) @ torch.ones(2, 1, 2)
        target = Target.from_pretrained(folder, "cpu", kernel=False)
        drafter = random_drafter(target, **dict(selector_rank=4, codebook_mlp=6, shortlist=64))
        answer = text(generate(target, drafter, [5], 6, tree_budget=1))
        assert write_answers(target, [[5], [6, 7]], 6)[0] == answer
        states = target.hidden_states(ids, drafter.config.target_layer_ids)
        drafter.train()(*states, ids, ids > 0, recipe=Recipe(kl_weight=0.15, cap_weight=0.1))[0].backward()
    assert drafter.fc.weight.grad.any()


def test_an_error_in_the_check_is_not_blamed_on_the_family(llama, monkeypatch):
    monkeypatch.setattr("target.attention.sdpa", Mock(side_effect=RuntimeError("no kernel image")))
    with pytest.raises(ValueError, match="broke off.*no kernel image") as refusal:
        Target.from_pretrained(llama, "cpu", kernel=False)
    assert "family" not in str(refusal.value).replace(str(llama), "")


@pytest.mark.parametrize(("is_built", "advice"), [(True, "check the driver"), (False, "has no CUDA")])
def test_a_missing_gpu_is_explained(is_built, advice, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    with pytest.raises(ValueError, match=advice):
        pick_device("cuda:0")
