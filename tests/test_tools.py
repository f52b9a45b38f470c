"""The dry run and the two timers, at tiny shapes. Nothing here depends on how long anything takes."""

import importlib.util
import math
import sys
from functools import partial

import pytest
import torch
from tiny import save_target
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import configurator
import train
from target import Target
from target.batch import Batch
from tools import dry_run, shapes, time_round, time_step
from training.ranks import Ranks

needs_zlab = pytest.mark.skipif(not importlib.util.find_spec("dflash"), reason="needs z-lab's dflash package")
CPU = torch.device("cpu")
SMALL = dict(
    device="cpu", dtype="float32", layers=2, sliding_layers=1, sliding_window=24, block_size=4, row_length=64,
    rows_per_step=2, max_anchors=16, chunk_anchors=8, write_batch_size=4, kl_weight=0.15, cap_weight=0.1,
)  # fmt: skip


@pytest.fixture(autouse=True)
def restore_settings():
    before = {script: configurator.settings(vars(script)) for script in (train, dry_run, time_round, time_step)}
    yield
    for script, settings in before.items():
        vars(script).update(settings)


def configure(folder, family="llama", target=None, **settings):
    vars(train).update(SMALL | settings, target=str(save_target(folder, family, **target or {})))


def cells(output, name):
    [line] = [line for line in output.splitlines() if line.startswith(f"| {name}")]
    return [float(cell) for cell in line.split("|")[2:-1] if cell.strip()]


def test_the_qwen_shapes_have_the_published_sizes():
    billions = {}
    for name in shapes.SHAPES:
        with torch.device("meta"):
            billions[name] = round(AutoModelForCausalLM.from_config(shapes.read_shape(name)).num_parameters() / 1e9, 1)
    assert billions == {"Qwen/Qwen3-8B": 8.2, "Qwen/Qwen3.6-27B": 26.9}  # the second without its vision tower
    assert shapes.read_shape("Qwen/Qwen3.6-27B", 4).layer_types == ["linear_attention"] * 3 + ["full_attention"]


@pytest.mark.parametrize("family, dtype", [("llama", "float32"), ("qwen3_5", "bfloat16")])
def test_the_dry_run_matches_what_the_allocator_sees_in_a_real_step(tmp_path, family, dtype):
    hybrid = dict(text_config=dict(shapes.read_shape(str(save_target(tmp_path, family))).to_dict(), vocab_size=8192))
    target = hybrid if family == "qwen3_5" else dict(vocab_size=8192)
    configure(tmp_path, family, target, dtype=dtype, row_length=256, max_anchors=96, chunk_anchors=32, server="none")
    peaks = dry_run.estimate()
    peak = max(peaks.values(), key=lambda parts: parts.total())

    drafter = train.build_drafter(Target.from_pretrained(tmp_path, "cpu", dtype))
    rank = Ranks("cpu")
    optimizers = train.build_optimizers(drafter, rank)

    def step():
        sums = train.accumulate(drafter, [(dry_run.full_row(256), key) for key in (1, 2)], 0.0)
        train.update(drafter, optimizers, rank, float(sums["weight"]), 0.5)

    real = time_step.peak_bytes(step, CPU) + sum(weight.nbytes for weight in drafter.parameters())
    assert peak["target weights"] == sum(weight.nbytes for weight in drafter.target.model.parameters())
    estimated = peak.total() - peak["target weights"] - peak["held-out states"]
    assert 0.97 < estimated / real < 1.1


def test_the_dry_run_counts_the_caches_and_the_shards_and_names_the_cure(tmp_path, capsys, monkeypatch):
    configure(tmp_path, "qwen3_5", write_batch_size=8)
    train.build_drafter(Target.from_pretrained(tmp_path, "cpu")).save_pretrained(tmp_path / "start")
    (tmp_path / "start" / "model.safetensors").unlink()  # a dry run of fine-tuning reads no weights either
    (tmp_path / "model.safetensors").rename(tmp_path / "aside")
    train.init_from = str(tmp_path / "start")
    vars(dry_run).update(ranks=4)
    peaks = dry_run.estimate()
    (tmp_path / "aside").rename(tmp_path / "model.safetensors")
    caches = Batch(Target.from_pretrained(tmp_path, "cpu"), 8, 64).decoder.caches
    assert peaks["writing data"]["caches"] == sum(each.nbytes for cache in caches for each in cache.buffers(False))
    assert 1 / 4 <= peaks["update"]["optimiser"] / (2 * peaks["update"]["drafter weights"]) < 1 / 3

    vars(dry_run).update(limit=1.0)
    monkeypatch.setattr(dry_run, "estimate", lambda: {phase: peaks[phase] for phase in ("drafter's chunk", "update")})
    with pytest.raises(ValueError, match="needs 3.0 GiB, and the limit is 1: lower chunk_anchors"):
        dry_run.main()
    assert cells(capsys.readouterr().out, "total") == [3.0, 3.0]


@needs_zlab
@pytest.mark.parametrize("family, real", [("llama", True), ("qwen3_5", False)])
def test_time_round_reports_every_part_at_every_context(tmp_path, capsys, monkeypatch, family, real):
    configure(tmp_path / "target", family, selector_rank=4)
    if real:
        train.build_drafter(Target.from_pretrained(train.target, "cpu")).save_pretrained(tmp_path / "drafter")
    choice = dict(drafter=str(tmp_path / "drafter")) if real else dict(target=train.target, drafter_layers=1)
    vars(time_round).update(choice, device="cpu", contexts=[8, 80], rounds=2)
    monkeypatch.setattr(time_round, "measure_bandwidth", partial(time_round.measure_bandwidth, size=2**20))
    verify = Target.verify
    time_round.main()
    output = capsys.readouterr().out
    for name in ("round of 16", "- draft", "- tree building", "- verify", "- commit", "outside", "of the", "our chain"):
        assert [math.isfinite(value) for value in cells(output, name)] == [True, True]
    assert len(cells(output, "z-lab's chain")) == (2 if family == "llama" else 0)
    assert ("real weights" in output) == real and "tau" not in output
    assert Target.verify is verify


def test_the_stopwatch_charges_an_inner_call_to_its_own_part_alone(monkeypatch):
    class Work:
        now = 0

        def inner(self):
            Work.now += 10

        def outer(self):
            Work.now += 1
            self.inner()
            Work.now += 2

    monkeypatch.setattr(time_round, "clock", lambda: Work.now)
    watch = time_round.Stopwatch("rest")
    with watch.charging((Work, "outer", "outer"), (Work, "inner", "inner")):
        Work().outer()
    assert watch.lap() == {"rest": 0, "outer": 3, "inner": 10}


@needs_zlab
def test_the_plain_step_finds_the_same_gradients_as_ours(tmp_path):
    configure(tmp_path, chunk_anchors=16)  # CAP is a mean over each chunk's right slots
    drafter, rows = train.build_drafter(Target.from_pretrained(tmp_path, "cpu")), [(dry_run.full_row(64, 2), 0)]
    theirs = time_round.zlab_model(drafter)
    theirs.target = drafter.target
    weight = train.accumulate(drafter, rows, 0.0)["weight"]
    assert time_step.plain_accumulate(theirs, rows, 0.0)["weight"] == pytest.approx(weight)
    for name, ours in drafter.named_parameters():
        assert theirs.get_parameter(name) is not ours
        torch.testing.assert_close(theirs.get_parameter(name).grad, ours.grad, atol=1e-4, rtol=1e-3)


def test_useful_flops_are_most_of_those_that_run_and_never_more(tmp_path):
    configure(tmp_path, chunk_anchors=16)
    drafter, row = train.build_drafter(Target.from_pretrained(tmp_path, "cpu")), dry_run.full_row(64, 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        train.accumulate(drafter, [(row, 0)], 0.0)
    assert 0.5 < sum(time_step.useful_flops(drafter, row, 0).values()) / counter.get_total_flops() <= 1


@needs_zlab
def test_time_step_reports_parts_anchors_and_peers_from_the_command_line(tmp_path, capsys, monkeypatch):
    configure(tmp_path)
    monkeypatch.setattr(time_step, "measure_peak_flops", lambda _: 1e9)
    monkeypatch.setattr(sys, "argv", ["time_step", "--repeats=1", "--shortlist=64", "--ranks=2", "--selector_rank=4"])
    dry_run.run_beside_train(time_step.main, vars(time_step))
    output = capsys.readouterr().out
    assert "A step is 1 x 64 tokens" in output
    assert [len(cells(output, name)) for name in (*time_step.PARTS, "whole step")] == [3] * 5
    assert [len(cells(output, name)) for name in ("4 ", "8 ", "12 ", "16 ", "ours ", "ours, with", "plain")] == [2] * 7


@pytest.mark.parametrize(
    "tool, settings, message",
    [
        (dry_run, dict(ranks=0), "ranks is 0"),
        (time_step, dict(documents=40), "row_length at least twice documents"),
        (time_step, dict(target_layers=9, plain=False), "target_layers is 9: give 2 to 4"),
        (time_round, dict(contexts=[]), "each of contexts must be 1 or more"),
        (time_round, dict(contexts=[1000]), "lower contexts or rounds"),
        (time_round, dict(drafter="out", target_layers=2), "drop one"),
        (time_round, dict(target="/no/such/folder"), "cannot read the config.json of target /no/such/folder"),
    ],
)
def test_bad_settings_are_refused_in_one_line(tmp_path, tool, settings, message):
    configure(tmp_path)
    vars(time_round).update(target=train.target)
    vars(tool).update(settings)
    with pytest.raises(ValueError, match=message):
        tool.main()
