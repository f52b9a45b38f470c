"""The meter, the dry run and the ablation, at tiny shapes. Nothing depends on how long anything takes."""

import importlib.util
import itertools
import json
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from defaults import PLAIN
from scripts import ROOT, flags
from tiny import byte_tokenizer, save_target
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import configurator
from data.render import encode_documents
from target import Target
from tools import ablation, dry_run, timing, workload
from tools.meter import metered
from tools.workload import Step, made_up_row

needs_zlab = pytest.mark.skipif(not importlib.util.find_spec("dflash"), reason="needs z-lab's dflash package")
PHASES = ("writing a token", "the update", "the target's pass", "drafter and losses")
SMALL = PLAIN | dict(
    device="cpu", dtype="float32", layers=2, sliding_layers=1, sliding_window=24, block_size=4, row_length=64,
    rows_per_step=2, max_anchors=16, chunk_anchors=8, write_batch_size=4, kl_weight=0.15, cap_weight=0.1,
    eval_prompts=1, eval_tokens=4,
)  # fmt: skip


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("llama"), vocab_size=4096)


def settings_for(folder, **given):
    scripts = [runpy.run_path(str(ROOT / "train.py")), vars(dry_run)]
    return configurator.configure(scripts, flags(**SMALL | given, target=folder))


def command(tool, *files, **settings):
    """As from the command line, but on the imported module, whose constants a test can lower."""
    with patch.object(sys, "argv", ["tool", *files, *flags(**settings)]), patch.dict(vars(tool)):
        configurator.run(tool.main, vars(tool), "train.py")


def cells(output, name):
    [line] = [line for line in output.splitlines() if line.startswith(f"| {name}")]
    return [float(cell) for cell in line.split("|")[2:-1] if cell.strip()]


def peak_bytes(function):
    """The most that the function holds at once beyond what was held before, as the CPU's allocator counts it."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))  # a release has negative bytes


def test_the_qwen_shapes_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [
            AutoModelForCausalLM.from_config(workload.read_shape(name)).num_parameters() for name in workload.SHAPES
        ]
    assert [round(size / 1e9, 1) for size in sizes] == [4.0, 8.2, 26.9]  # the last without its vision tower
    assert workload.read_shape("Qwen/Qwen3.6-27B", 4).layer_types == ["linear_attention"] * 3 + ["full_attention"]


@pytest.mark.parametrize("inference", [False, True])
def test_the_meter_charges_each_kernel_its_floor(inference):
    n, cases = 8192, []
    with metered() as meter, torch.inference_mode(inference):
        x, index = (
            torch.empty(n, n, dtype=torch.bfloat16, device="meta"),
            torch.empty(3, dtype=torch.long, device="meta"),
        )
        heads = x.view(1, 64, n, 128)
        for work, kernels, flops, moved in [
            (lambda: F.linear(x, x), 1, 2 * n**3, 6 * n * n),
            (lambda: x.float() + x[0], 2, 0, (2 + 4) * n * n + 8 * n * n + 2 * n),
            (lambda: x.T.reshape(-1), 1, 0, 4 * n * n),
            (lambda: x.mul_(2), 1, 0, 4 * n * n),
            (lambda: x.zero_(), 1, 0, 2 * n * n),
            (lambda: x[index], 1, 0, 2 * 6 * n + 24),
            (lambda: x.index_copy_(0, index, x[:3]), 1, 0, 2 * 6 * n + 24),
            (lambda: F.rms_norm(x, [n], x[0]), 1, 0, 4 * n * n + 2 * n),
            (lambda: F.scaled_dot_product_attention(heads, heads, heads), 1, 4 * 64 * n * n * 128, 8 * n * n),
            (lambda: (x[:5].T.to(x.dtype), x.reshape(-1), torch.ones(9) + 1), 0, 0, 0),
        ] * 2:  # the second time, results are remembered
            work()
            cost = meter.take()
            assert (cost["kernels"], cost["flops"], cost["bytes"]) == (kernels, flops, moved)
            cases.append(cost)
    assert [cases[i]["nanoseconds"] for i in (0, 3, 5)] == [round(2 * n**3 / 700e3), round(4 * n * n / 3e3), 2000]
    assert [cases[i]["peak"] - 24 for i in (0, 1, 3)] == [4 * n * n, 10 * n * n, 2 * n * n]


@pytest.mark.parametrize("dtype, recompute", [("float32", False), ("bfloat16", True)])
def test_the_forecast_matches_the_allocator_and_the_flop_counter_in_a_real_step(llama, dtype, recompute):
    sizes = dict(row_length=256, max_anchors=96, chunk_anchors=32, server="none")
    settings = settings_for(llama, dtype=dtype, recompute=recompute, **sizes)
    costs, target = dry_run.forecast(settings), Target.from_pretrained(llama, "cpu", dtype, kernel=False)
    weights = sum(weight.nbytes for weight in target.model.parameters())

    def whole_step():
        step, row = Step(target, settings), made_up_row(target, settings, (1,))
        for _ in range(2):
            step.learn(row, step.states(row))
        step.update()

    real = peak_bytes(whole_step)
    assert 0.97 < (costs["drafter and losses"]["peak"] - weights) / real < 1.15

    step, row = Step(target, settings), made_up_row(target, settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step.learn(row, step.states(row))
    flops = costs["the target's pass"]["flops"] + costs["drafter and losses"]["flops"]
    assert 1 <= flops / counter.get_total_flops() < 1.05  # fused attention's backward makes its scores again


def test_the_forecast_counts_caches_and_shards_and_reads_no_weights(tmp_path):
    folder = save_target(tmp_path / "target", "qwen3_5")
    drafter = Step(Target.from_pretrained(folder, "cpu"), settings_for(folder)).drafter
    drafter.save_pretrained(tmp_path / "start")
    for weights in tmp_path.glob("*/model.safetensors"):
        weights.unlink()
    few = dry_run.forecast(settings_for(folder, init_from=tmp_path / "start", write_batch_size=4, ranks=4))
    many = dry_run.forecast(settings_for(folder, init_from=tmp_path / "start", write_batch_size=24, ranks=1))
    recurrent = 3 * (4 * (8 * 12 + 8 * (8 + 12)) + 3 * (2 * 16 + 48))  # layers' states, backlogs and last inputs
    a_row = 4 * (recurrent + 2 * 2 * 64 * 16)  # and one layer's keys and values
    assert 1 <= (many["writing a token"]["peak"] - few["writing a token"]["peak"]) / (20 * a_row) < 1.6
    saved = many["the target's pass"]["peak"] - few["the target's pass"]["peak"]
    assert saved / sum(weight.nbytes for weight in drafter.parameters()) == pytest.approx(2 * 3 / 4, rel=0.1)


def test_the_dry_run_ends_on_a_row_and_names_the_cure(llama, capsys):
    with pytest.raises(SystemExit, match="needs 3.0 GiB, and the limit is 1: .*lower max_anchors"):
        command(
            dry_run,
            **SMALL | dict(conversations=10**7, epochs=3, device="cuda"),
            target=llama,
            limit=1,
            mean_tokens=32,
            ranks=2,
        )
    output = capsys.readouterr().out
    writing, update, *row = (cells(output, name) for name in PHASES)
    kernels, seconds = sum(part[1] for part in row), sum(part[-1] for part in row) / 1000
    assert output.endswith(f"a row: {seconds:.2f} s or more, {kernels:,.0f} kernels, 3.0 GiB\n")
    expected = [32e7 / (2 * 4) * writing[-1] / 3.6e6, 3 * 32e7 / (2 * 64) * (seconds + update[-1] / 1000) / 3600]
    assert list(map(float, re.findall(r"([\d.]+) hours or more", output))) == pytest.approx(expected, rel=0.04)


def test_the_dry_run_takes_extensions_that_nothing_has_imported_yet(llama):
    settings = flags(**SMALL | dict(device="cuda", selector_rank=8, codebook_mlp=8, optimizer="muon"), target=llama)
    result = subprocess.run(
        [sys.executable, "-m", "tools.dry_run", *settings], cwd=ROOT, capture_output=True, text=True
    )
    assert "a row: " in result.stdout, result.stderr


def test_the_dry_run_counts_the_documents_that_a_chat_of_several_turns_makes(llama):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        Path(pytest.importorskip("trl").__file__).parent / "chat_templates/qwen3_6.jinja"
    ).read_text()
    turn = [{"role": "user", "content": "q" * 100}, {"role": "assistant", "content": "a" * 900}]
    documents = [len(ids) for ids, _ in encode_documents(tokenizer, {"messages": 3 * turn, "thinking": False}, [2])]
    written, trained = dry_run.conversation_tokens(
        settings_for(llama, turns=3, mean_tokens=documents[0], row_length=4096)
    )
    assert (written, trained) == pytest.approx((documents[-1], sum(documents)), rel=0.03)
    assert dry_run.conversation_tokens(settings_for(llama, turns=3.5, mean_tokens=24)) == (64, 24 + 48 + 64)
    assert dry_run.conversation_tokens(settings_for(llama, turns=1.5, mean_tokens=24)) == (36, 24 + 24)


def test_the_ablation_trains_what_is_missing_or_stale(tmp_path, capsys, monkeypatch):
    small = dict(target_layer_ids=[0, 2], conversations=6, max_new_tokens=8, shortlist=0, minutes=0.001, seeds=[3])
    small |= dict(variants={"D-PACE": {"dpace": True}, "block 9": {"block_size": 9}, "as it is": {}})
    target, out = save_target(tmp_path / "t"), tmp_path / "out"
    start = partial(command, ablation, "config/ablation.py", **SMALL | small, target=target, out_dir=out)

    def results():
        return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]

    start(only="D-PACE")
    start(only="block 9,D-PACE")
    assert [(result["variant"], result["seed"]) for result in results()] == [("D-PACE", 3), ("block 9", 3)]
    assert f"{results()[1]['tau_tree']:.3f} ± 0.000" in (out / "table.md").read_text()
    start(only="D-PACE", learning_rate=0.02)
    assert len(results()) == 3 and "block 9" not in (out / "table.md").read_text()
    folders = ["D-PACE-seed3", "block_9-seed3", "D-PACE-seed3-2"]
    assert [result["folder"] for result in results()] == folders and results()[0]["minutes"] == 0.001
    assert {log.parent.name for log in out.glob("runs/*/log.jsonl")} == set(folders)
    monkeypatch.setattr(ablation, "code_hash", lambda: "edited")
    start(only="D-PACE")
    assert len(results()) == 4

    own = dict(SMALL, target=target, data=out / "conversations", out_dir=out)
    command(ablation, **own | dict(max_iters=2), seeds=[0], variants={"mine": {}, "deeper": {"layers": 3}})
    assert [(result["variant"], result["steps"]) for result in results()[4:]] == [("mine", 2), ("deeper", 2)]
    assert re.search(r"deeper .* [+-]\d\.\d+ \[", (out / "table.md").read_text())


def test_the_ablations_change_is_paired_and_pools_the_seeds_that_both_have():
    def runs(*gains):
        """In each seed's run, every round gains the prompt's own number of tokens and that many more."""
        rounds = [{"tree": [[prompt + gain] * 5 for prompt in range(1, 9)]} for gain in gains]
        return [{"seed": seed, "rounds": each} for seed, each in enumerate(rounds)]

    assert ablation.paired_change(runs(0, 1), runs(1, 3), "tree") == "+1.500 [+1.500, +1.500]"
    assert ablation.paired_change(runs(0, 9), runs(1), "tree") == "+1.000 [+1.000, +1.000]"


@pytest.mark.parametrize(
    "tool, settings, message",
    [
        (dry_run, dict(ranks=0, server="none", device="cuda"), "ranks is 0"),
        (dry_run, dict(device="cpu"), "--device would have no effect"),
        (dry_run, dict(out_dir="mine"), "--out_dir would have no effect"),
        (timing, dict(data="chats.jsonl"), "--data would have no effect"),
        (ablation, {}, "nothing to compare"),
        (ablation, dict(variants={"a": {}}, max_iters=1, max_minutes=1), "not both"),
        (ablation, dict(variants={"a": {"muon_steps": 2}}), "sets muon_steps to no effect"),
        (ablation, dict(variants={"a": {}}, muon_steps=2), "--muon_steps would have no effect"),
        (ablation, dict(variants={"a": {"lr": 1}}), "sets lr, which is no setting"),
        (ablation, dict(variants={"a": {"row_length": 64}}), "all variants share"),
        (dry_run, dict(row_length=1, device="cuda"), "row_length is 1"),
        (timing, dict(row_length=2, contexts=[8]), "row_length is 2"),
        (timing, dict(target_layers=9), "target_layers is 9: give 2 to 4"),
        (timing, dict(contexts=[]), "each of contexts must be 1 or more"),
        (timing, dict(contexts=[1000]), "lower contexts or rounds"),
        (timing, dict(target="/no/such/folder"), "cannot read the config.json of target /no/such/folder"),
    ],
)
def test_bad_settings_are_refused_in_one_line(llama, tool, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        command(tool, **dict(target=llama, device="cpu") | settings)
