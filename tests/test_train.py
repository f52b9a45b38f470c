import json
import os
import signal
import sys
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from scripts import TINY, log, run, state, torchrun
from tiny import random_drafter, save_target

import training.evaluate
import training.state
from model import Drafter, read_config
from target import Target


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n)))} for n in range(3, 17)]
    (folder / "chats.json").write_text(json.dumps(rows))
    recipe = dict(noise_start=0.1, noise_end=0.01, kl_weight=0.2, cap_weight=0.1, selector_rank=4, shortlist=64)
    paths = dict(target=save_target(folder / "target", "qwen3_5"), data=folder / "chats.json")
    return TINY | recipe | paths | dict(max_iters=8, eval_interval=3)


def after_steps(monkeypatch, steps, action):
    take = training.state.Stream.take

    def hooked(self, count):
        if self.progress.step == steps:
            action()
        return take(self, count)

    monkeypatch.setattr(training.state.Stream, "take", hooked)


def interrupt(monkeypatch, number, **settings):
    with monkeypatch.context() as patched, pytest.raises(SystemExit) as stop:
        after_steps(patched, 3, lambda: os.kill(os.getpid(), number))
        run("train.py", **settings)
    assert stop.value.code == 128 + number and training.state.read_progress(settings["out_dir"]).step == 4


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    run("train.py", **base, out_dir=out)
    return out


def test_a_run_logs_each_evaluation_and_keeps_the_best_drafter(base, whole):
    records = log(whole)
    assert [record["step"] for record in records] == [0, 3, 6, 8] and records[-1]["epoch"] > 0
    assert {"loss", "ce", "kl", "cap", "selector", "tau_chain", "tau_tree", "tokens_per_second"} < set(records[-1])
    assert len(records[-1]["accuracy"]) == 3 and records[-1]["loss"] < records[1]["loss"]
    assert training.state.read_progress(whole).best_tau == max(record["tau_tree"] for record in records)
    assert Drafter.from_pretrained(whole, Target.from_pretrained(base["target"])).config.target == str(base["target"])


@pytest.mark.parametrize("number, optimizer", [(signal.SIGTERM, "adamw"), (signal.SIGINT, "muon")])
def test_stopped_and_resumed_equals_uninterrupted(base, number, optimizer, tmp_path, monkeypatch):
    run("train.py", **base, out_dir=tmp_path / "whole", optimizer=optimizer)
    interrupt(monkeypatch, number, **base, out_dir=tmp_path / "out", optimizer=optimizer)
    run("train.py", out_dir=tmp_path / "out", init_from="resume")  # the run remembers its settings
    torch.testing.assert_close(state(tmp_path / "out"), state(tmp_path / "whole"), atol=0, rtol=0)
    assert [r["tau_tree"] for r in log(tmp_path / "out")] == [r["tau_tree"] for r in log(tmp_path / "whole")]


@pytest.mark.parametrize("fault", [OSError("No space left on device"), SystemExit("killed")])
def test_a_failed_save_leaves_the_last_one_whole(base, whole, fault, tmp_path, monkeypatch):
    def torn(tensors, path):
        path.write_bytes(b"half a file")
        raise fault

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="make room|killed"):
        after_steps(patched, 4, lambda: patched.setattr(training.state, "save_file", torn))
        run("train.py", **base, out_dir=tmp_path)
    assert training.state.read_progress(tmp_path).step == 3
    run("train.py", out_dir=tmp_path, init_from="resume")
    torch.testing.assert_close(state(tmp_path), state(whole), atol=0, rtol=0)
    assert len(log(tmp_path)) == 4 and len(list((tmp_path / "state").glob("step*"))) == 1


def test_two_nodes_resume_one_ranks_run_and_make_its_updates(base, whole, tmp_path, monkeypatch):
    interrupt(monkeypatch, signal.SIGTERM, **base, out_dir=tmp_path)
    torchrun(2, 1, out_dir=tmp_path, init_from="resume")
    torch.testing.assert_close(state(tmp_path), state(whole), atol=1e-5, rtol=1e-3)
    run("train.py", out_dir=tmp_path, init_from="resume", max_iters=9)  # and one rank reads what two wrote
    assert state(tmp_path)["fc.weight/step"] == 9


def test_a_rank_with_nothing_to_learn_hangs_nobody(base, tmp_path):
    settings = base | dict(rows_per_step=1, eval_prompts=1, max_iters=3, optimizer="muon")
    torchrun(1, 2, **settings, out_dir=tmp_path / "two")
    run("train.py", **settings, out_dir=tmp_path / "one")
    torch.testing.assert_close(state(tmp_path / "two"), state(tmp_path / "one"), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_loss_that_is_not_finite_never_reaches_the_weights(base, lasting, tmp_path, monkeypatch):
    real, poisoned = Target.hidden_states, []

    def hidden_states(*arguments):
        factor = poisoned.pop() if poisoned else 1.0
        return tuple(states * factor for states in real(*arguments))

    monkeypatch.setattr(Target, "hidden_states", hidden_states)
    after_steps(monkeypatch, 2, lambda: poisoned.extend([torch.nan] * (99 if lasting else 1)))
    if lasting:
        with pytest.raises(SystemExit, match="not finite at step 5.*target's hidden states"):
            run("train.py", **base, out_dir=tmp_path)
    else:
        run("train.py", **base, out_dir=tmp_path)
    assert state(tmp_path)["fc.weight/step"] == (2 if lasting else 7)
    assert all(tensor.isfinite().all() for tensor in state(tmp_path).values())


def test_a_fault_shows_before_any_data_is_written(base, tmp_path, monkeypatch):
    monkeypatch.setattr(training.state, "save_file", Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(SystemExit, match="No space"):
        run("train.py", **base | dict(data=None), out_dir=tmp_path)
    assert not (tmp_path / "conversations").exists()


def test_written_data_is_kept_for_the_next_run(base, tmp_path):
    settings = base | dict(data=None, conversations=6, max_new_tokens=8, max_iters=1, out_dir=tmp_path)
    run("train.py", **settings, prepare_only=True)
    written = tmp_path / "conversations" / "rank0.jsonl"
    before = written.stat().st_mtime_ns
    assert len(written.read_bytes().splitlines()) == 6 and not (tmp_path / "config.json").exists()
    run("train.py", **settings)
    assert written.stat().st_mtime_ns == before and log(tmp_path)[-1]["step"] == 1


def test_fine_tuning_starts_from_the_drafter_on_another_target_and_block(base, tmp_path):
    deeper = Target.from_pretrained(save_target(tmp_path / "deeper", num_hidden_layers=6))
    published = random_drafter(deeper, target_layer_ids=[1, 4])
    published.save_pretrained(tmp_path / "published")
    run(
        "train.py", **base | dict(max_iters=0, block_size=7), init_from=tmp_path / "published", out_dir=tmp_path / "out"
    )
    config = read_config(tmp_path / "out")
    assert (config.block_size, config.num_target_layers, config.target) == (7, 4, str(base["target"]))
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["fc.weight"], published.fc.weight.bfloat16())


def test_epochs_or_minutes_set_the_length_and_bf16_keeps_fp32_weights(base, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(__spec__=Mock()))
    run("train.py", **base | dict(max_iters=None, dtype="bfloat16"), epochs=1, wandb_project="p", out_dir=tmp_path)
    assert log(tmp_path)[-1]["epoch"] == 1 and state(tmp_path)["fc.weight/weight"].dtype == torch.float32
    assert wandb.init.return_value.log.call_count == len(log(tmp_path))
    run("train.py", **base | dict(max_iters=None), max_minutes=1e-6, out_dir=tmp_path, overwrite=True)
    assert log(tmp_path)[-1]["step"] == 1


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(data="nowhere.jsonl"), "nowhere.jsonl"),
        (dict(init_from="resume"), "no run to resume"),
        (dict(init_from="./nowhere"), "no drafter"),
        (dict(target="./nowhere"), "cannot load target"),
        (dict(kl_weight=2), "kl_weight"),
        (dict(rows_per_step=0), "rows_per_step"),
        (dict(block_size=1), "block_size"),
        (dict(optimizer="sgd"), "optimizer"),
        (dict(target_layer_ids=[1, 9]), "target_layer_ids"),
    ],
)
def test_bad_settings_get_one_line(base, change, cause, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        run("train.py", **base | change, out_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_run_is_not_overwritten_nor_resumed_on_other_data(base, whole, tmp_path):
    before = state(whole)
    with pytest.raises(SystemExit, match="holds a run"):
        run("train.py", **base, out_dir=whole)
    (tmp_path / "other.json").write_text(base["data"].read_text().replace("Count", "Go up"))
    with pytest.raises(SystemExit, match="data has changed"):
        run("train.py", out_dir=whole, init_from="resume", data=tmp_path / "other.json")
    with pytest.raises(SystemExit, match="optimizer cannot change"):
        run("train.py", out_dir=whole, init_from="resume", optimizer="muon")
    with pytest.raises(SystemExit, match="not a drafter"):
        run("train.py", **base, out_dir=base["target"], overwrite=True)
    torch.testing.assert_close(state(whole), before, atol=0, rtol=0)


@pytest.mark.parametrize("change", [{}, dict(regenerate=True), dict(data=None, conversations=10**6)])
def test_showing_masks_is_quick_and_leaves_nothing(base, change, tmp_path, capsys):
    run("train.py", **base | change | dict(row_length=256), max_new_tokens=4, show_mask=True, out_dir=tmp_path)
    assert capsys.readouterr().out.count("\033[30;42m") == 3 and not list(tmp_path.iterdir())


def test_a_target_that_overflows_fails_the_trial(base, tmp_path, monkeypatch):
    real = Target.hidden_states
    monkeypatch.setattr(Target, "hidden_states", lambda *arguments: [states / 0 for states in real(*arguments)])
    monkeypatch.setattr(training.evaluate, "Evaluator", Mock())
    with pytest.raises(SystemExit, match="not finite at the trial step"):
        run("train.py", **base, out_dir=tmp_path)
