import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from defaults import PLAIN, train_script
from huggingface_hub import ModelCard
from pretend import pretend_gpu
from safetensors.torch import load_file, save_file
from scripts import ROOT, TINY, after_steps, flags, log, log_lines, run, state, torchrun
from tiny import random_drafter, random_ids, save_target

import training.evaluate
import training.state
from checkpoint.config import DrafterConfig
from checkpoint.files import read_config, read_weights
from common.messages import say
from configurator import Settings, configure
from data.pack import Corpus
from ddtree import generate
from evaluation.scores import tau
from model import Drafter
from target import Target
from target.info import read_info
from training.evaluate import is_clearly_worse
from training.log import Log
from training.optimizer import Optimizer
from training.ranks import Ranks
from training.shape import INHERITED


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n)))} for n in range(3, 17)]
    (folder / "chats.json").write_text(json.dumps(rows))
    recipe = dict(noise_start=0.1, noise_end=0.01, kl_weight=0.2, cap_weight=0.1, selector_rank=4, shortlist=64)
    paths = dict(target=save_target(folder / "target", "qwen3_5"), data=folder / "chats.json")
    plain_tables = dict(codebook_mlp=0)  # so that the exported tensors are those of the state
    return PLAIN | TINY | recipe | plain_tables | paths | dict(max_iters=8, eval_interval=3)


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def exported_is(out, weights):
    stored = read_weights(out)
    return all(torch.equal(tensor, weights[f"{name}/weight"].bfloat16()) for name, tensor in stored.items())


def interrupt(monkeypatch, number, **settings):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup, which a run would heed
    with monkeypatch.context() as patched, pytest.raises(SystemExit) as stop:
        after_steps(patched, 3, lambda: os.kill(os.getpid(), number))
        run("train.py", **settings)
    assert stop.value.code == 128 + number and training.state.read_progress(settings["out_dir"]).step == 4


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    run("train.py", **base, out_dir=out)
    return out


def test_a_run_logs_each_evaluation(base, whole):
    records = log(whole)
    assert [record["step"] for record in records] == [0, 3, 6, 8] and records[-1]["epoch"] > 0
    assert {"loss", "ce", "kl", "cap", "selector", "tau_chain", "tau_tree", "tokens_per_second"} < set(records[-1])
    assert len(records[-1]["accuracy"]) == 3 and records[-1]["loss"] < records[1]["loss"]
    assert exported_is(whole, state(whole))
    progress = training.state.read_progress(whole)
    assert (progress.exported_step, progress.best_tau) == (8, records[-1]["tau_tree"])
    assert Drafter.from_pretrained(whole, Target.from_pretrained(base["target"])).config.target == str(base["target"])


def test_the_losses_are_logged_between_evaluations_and_once_after_a_crash(base, whole, tmp_path, monkeypatch):
    assert [line["step"] for line in log_lines(whole)] == [0, 3, 5, 6, 8]
    settings = base | dict(log_interval=1, out_dir=tmp_path)
    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="killed"):
        after_steps(patched, 6, lambda: sys.exit("killed"))
        run("train.py", **settings)
    before = log_lines(tmp_path)
    assert [line["step"] for line in before] == list(range(6)) and training.state.read_progress(tmp_path).step == 3
    run("train.py", out_dir=tmp_path, init_from="resume")
    lines = log_lines(tmp_path)
    assert [line["step"] for line in lines] == list(range(9))
    assert [line["loss"] for line in lines[1:6]] == [line["loss"] for line in before[1:]]
    assert min(line["loss"] for line in lines[4:6]) < log_lines(whole)[2]["loss"] < max(e["loss"] for e in lines[4:6])


def test_the_trial_hides_its_own_log_and_no_notice(base, tmp_path, monkeypatch, capsys):
    real, notices = Target.hidden_states, ["Said once, in the trial"]

    def hidden_states(*arguments):
        while notices:
            say(notices.pop())
        return real(*arguments)

    monkeypatch.setattr(Target, "hidden_states", hidden_states)
    run("train.py", **base | dict(max_iters=1), out_dir=tmp_path)
    in_the_trial, _, after = capsys.readouterr().err.partition("A trial step")
    assert "Said once" in in_the_trial and "tau_tree" not in in_the_trial and "tau_tree" in after


@pytest.mark.parametrize("users", ["", "max_split_size_mb:512"])
def test_cuda_gets_expandable_segments_unless_the_user_has_set_the_allocator(users):
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings(users)  # as PYTORCH_ALLOC_CONF does
    with pretend_gpu():
        Ranks("cuda")
    after = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings(before)
    assert after == (users or "expandable_segments:True")


def test_is_causal_reaches_the_drafter_and_a_fine_tune_keeps_or_changes_it(base, tmp_path):
    brief = base | dict(max_iters=0)
    run("train.py", **brief | dict(sliding_layers=2), is_causal=True, out_dir=tmp_path / "first")
    unshaped = {name: value for name, value in brief.items() if name not in INHERITED}
    run("train.py", **unshaped, sliding_layers=1, is_causal=False, init_from=tmp_path / "first", out_dir=tmp_path / "b")
    run("train.py", **unshaped, init_from=tmp_path / "b", out_dir=tmp_path / "c")
    assert [read_config(tmp_path / name).is_causal for name in ("first", "b", "c")] == [True, False, False]


def scripted_taus(monkeypatch, gains):
    """Each step's evaluation finds these tokens a pass on each of its answers."""
    log_step, steps = Log.step, [0]

    def evaluate(*_):
        rounds = [[gain] * (60 // gain) for gain in gains.get(steps[-1], [1] * 8)]
        return {"tau_tree": tau(rounds), "rounds": rounds}

    def note_step(self, *arguments):
        if not self.quiet:  # as the trial's is
            steps.append(self.progress.step)
        log_step(self, *arguments)

    monkeypatch.setattr(Log, "step", note_step)
    monkeypatch.setattr(training.evaluate.Evaluator, "__call__", evaluate)


def test_an_earlier_step_is_exported_if_it_is_clearly_better_and_the_last_on_request(
    base, tmp_path, monkeypatch, capsys
):
    states = {}  # the random drafter is lucky, step 6 is worse than 3 within the noise, and step 8 beyond it
    scripted_taus(monkeypatch, {0: [6] * 8, 3: [2, 4] * 4, 6: [3, 2] * 4, 8: [1, 2] * 4})
    after_steps(monkeypatch, 7, lambda: states.update(state(tmp_path)))
    run("train.py", **base, out_dir=tmp_path)
    assert exported_is(tmp_path, states) and not exported_is(tmp_path, state(tmp_path))
    assert "is that of step 6 of 8" in capsys.readouterr().err
    run("train.py", out_dir=tmp_path, init_from="resume", export="last")
    assert exported_is(tmp_path, state(tmp_path)) and training.state.read_progress(tmp_path).exported_step == 8
    assert "is that of step 8, the last" in capsys.readouterr().err and len(log(tmp_path)) == 4


@pytest.mark.parametrize("prompts", [1, 2, 4, 32])
def test_noise_is_rarely_taken_for_a_drop_and_a_halving_always(prompts):
    rng = np.random.default_rng(prompts)

    def rounds(mean):
        return (1 + rng.poisson(mean - 1, (prompts, 30))).tolist()

    assert sum(is_clearly_worse(rounds(2), than=rounds(2)) for _ in range(100)) <= 6
    assert all(is_clearly_worse(rounds(1.5), than=rounds(3)) for _ in range(10))


def test_a_fine_tune_that_did_harm_says_so_to_the_end(base, whole, tmp_path, monkeypatch, capsys):
    scripted_taus(monkeypatch, {0: [3] * 8})
    run("train.py", **base | dict(max_iters=2), init_from=whole, out_dir=tmp_path / "out")
    assert f"step 0 of 2, so it has the weights that the run began with, from {whole}" in capsys.readouterr().err
    assert exported_is(tmp_path / "out", state(whole))
    run("tools/publish.py", out_dir=tmp_path / "out", folder=tmp_path / "upload")
    card = (tmp_path / "upload/README.md").read_text()
    assert "starting weights (step 0)" in card and "began from another drafter" in card and whole.name not in card


@pytest.mark.parametrize(
    "number, change", [(signal.SIGHUP, {}), (signal.SIGINT, dict(optimizer="muon", dtype="bfloat16", codebook_mlp=4))]
)
def test_stopped_and_resumed_equals_uninterrupted(base, whole, number, change, tmp_path, monkeypatch):
    if change:
        run("train.py", **base | change, out_dir=tmp_path / "whole")
    else:
        shutil.copytree(whole, tmp_path / "whole")
    interrupt(monkeypatch, number, **base | change, out_dir=tmp_path / "out")
    run("train.py", out_dir=tmp_path / "out", init_from="resume")  # the run remembers its settings
    torch.testing.assert_close(state(tmp_path / "out"), state(tmp_path / "whole"), atol=0, rtol=0)
    assert [r["tau_tree"] for r in log(tmp_path / "out")] == [r["tau_tree"] for r in log(tmp_path / "whole")]


def test_a_run_that_loses_its_terminal_saves_and_leaves_the_trained_drafter(base, tmp_path):
    endless = flags(**base | dict(max_iters=10**6, eval_interval=10**6, warmup=0), out_dir=tmp_path)
    with subprocess.Popen([sys.executable, ROOT / "train.py", *endless], stderr=subprocess.PIPE, text=True) as first:
        try:
            next(line for line in first.stderr if "remaining steps" in line)
            with pytest.raises(SystemExit, match="another run is using"):
                run("train.py", out_dir=tmp_path, init_from="resume")
        finally:
            first.stderr.close()  # as Ctrl-C ends a tee
            first.send_signal(signal.SIGINT)
    step = training.state.read_progress(tmp_path).step
    assert first.returncode == 130 and step >= 3 and exported_is(tmp_path, state(tmp_path))
    run("train.py", out_dir=tmp_path, init_from="resume", max_iters=step)
    assert [record["step"] for record in log(tmp_path)] == [0, step]


def test_a_run_and_its_target_move_but_another_target_is_refused(base, tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(base["target"], old / "target")
    written = dict(data=None, conversations=6, max_new_tokens=8, max_iters=1)
    run("train.py", **base | written | dict(target=old / "target"), out_dir=old / "out")
    monkeypatch.chdir(old.rename(new))
    other = shutil.copytree("target", "other")
    weights = {name: 1.1 * weight for name, weight in load_file("target/model.safetensors").items()}
    save_file(weights, "other/model.safetensors", {"format": "pt"})
    before = files(new / "out")
    for change, cause in [(dict(target=other), "other weights"), (dict(conversations=12), "conversations cannot")]:
        with pytest.raises(SystemExit, match=cause):
            run("train.py", **dict(init_from="resume", max_iters=2, target="target") | change)
    assert files(new / "out") == before
    run("train.py", init_from="resume", max_iters=2, target="target")
    assert log(new / "out")[-1]["step"] == 2 and read_config("out").target == str(new / "target")


def zero_the_middle(path):
    stored = path.read_bytes()
    path.write_bytes(stored[:-400] + bytes(200) + stored[-200:])


@pytest.fixture(scope="module")
def laptops(base, tmp_path_factory):
    """A run of config/cpu.py, made small. Its selector trains MLPs, which an export folds into the tables."""
    out = tmp_path_factory.mktemp("laptops")
    inputs = {name: base[name] for name in ("device", "dtype", "target", "data", "eval_prompts", "eval_tokens")}
    sizes = dict(intermediate_size=32, selector_rank=4, selector_top_k=8, codebook_mlp=8, shortlist=64, row_length=96)
    run("train.py", "config/cpu.py", **inputs, **sizes, pack_length=96, max_iters=8, max_minutes=None, out_dir=out)
    assert state(out).keys() > {f"{name}/weight" for name in read_weights(out)} and read_config(out).selector_rank
    return out


@pytest.fixture(params=["whole", "laptops"])
def finished(request):
    return request.getfixturevalue(request.param)


def test_damage_at_full_size_is_mended_or_refused(finished, tmp_path, capsys):
    out = shutil.copytree(finished, tmp_path / "out")
    for name in ("drafter/model.safetensors", "tokens/tokens.bin"):
        zero_the_middle(out / name)
    run("train.py", out_dir=out, init_from="resume")
    assert "best drafter so far is lost" in capsys.readouterr().err
    assert training.state.read_progress(finished).exported_step == 8  # so the latest is the one that was lost
    torch.testing.assert_close(read_weights(out), read_weights(finished), atol=0, rtol=0)
    assert (out / "tokens/tokens.bin").read_bytes() == (finished / "tokens/tokens.bin").read_bytes()
    zero_the_middle(next(out.glob("state/*/rank0.safetensors")))
    with pytest.raises(SystemExit, match="is damaged"):
        run("train.py", out_dir=out, init_from="resume")


@pytest.mark.parametrize("learning_rate", [100, 1e12])
def test_a_diverged_state_never_replaces_the_last_good_one(finished, learning_rate, tmp_path, capsys):
    out = shutil.copytree(finished, tmp_path / "out")
    with pytest.raises(SystemExit, match="diverged") if learning_rate > 100 else nullcontext():
        run("train.py", out_dir=out, init_from="resume", max_iters=14, learning_rate=learning_rate, eval_interval=1)
    assert learning_rate > 100 or "diverged" in capsys.readouterr().err
    torch.testing.assert_close(state(out), state(finished), atol=0, rtol=0)
    assert (out / "drafter/model.safetensors").read_bytes() == (finished / "drafter/model.safetensors").read_bytes()


def test_eval_data_is_measured_on_whole_conversations(base, tmp_path):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(["Hi", "Yes?", "Why?"])]
    (tmp_path / "log.json").write_text(json.dumps([{"messages": turns}]))
    arguments = flags(**base | dict(eval_data=tmp_path / "log.json"))
    settings = configure([runpy.run_path(str(ROOT / "train.py"))], arguments)
    info = read_info(base["target"])
    expected = info.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert training.evaluate.given_prompts(info, settings) == [expected]


def test_another_evaluation_scores_the_best_drafter_again(base, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    (tmp_path / "real.txt").write_text("Hello?\nAnd you?\n")
    run("train.py", out_dir=out, init_from="resume", eval_data=tmp_path / "real.txt", eval_tokens=1, max_iters=9)
    assert training.state.read_progress(out).best_tau == log(out)[-1]["tau_tree"] == 1.0  # one token, one pass


@pytest.mark.parametrize("fault", [OSError("No space left on device"), SystemExit("killed")])
def test_a_failed_save_leaves_the_last_one_whole(base, whole, fault, tmp_path, monkeypatch):
    def torn(path, tensors):
        path.write_bytes(b"half a file")
        raise fault

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="make room|killed"):
        after_steps(patched, 4, lambda: patched.setattr(training.state, "write_tensors", torn))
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
    monkeypatch.setattr(training.state, "write_tensors", Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(SystemExit, match="No space"):
        run("train.py", **base | dict(data=None), out_dir=tmp_path)
    assert not (tmp_path / "conversations").exists()


def test_written_data_is_kept_for_the_next_run(base, tmp_path):
    settings = base | dict(data=None, conversations=6, max_new_tokens=8, max_iters=1, out_dir=tmp_path)
    run("train.py", **settings, prepare_only=True)
    written = tmp_path / "conversations" / "rank0.jsonl"
    before = written.stat().st_mtime_ns
    assert len(written.read_bytes().splitlines()) == 6 and not (tmp_path / "drafter").exists()
    run("train.py", **settings)
    assert written.stat().st_mtime_ns == before and log(tmp_path)[-1]["step"] == 1


def test_fine_tuning_starts_from_the_drafter_on_another_target_and_block(base, tmp_path):
    deeper = Target.from_pretrained(save_target(tmp_path / "deeper", num_hidden_layers=6))
    published = random_drafter(deeper, target_layer_ids=[1, 4])
    published.save_pretrained(tmp_path / "published")
    unshaped = {name: value for name, value in base.items() if name not in INHERITED}
    run(
        "train.py",
        **unshaped | dict(max_iters=0),
        block_size=7,
        init_from=tmp_path / "published",
        out_dir=tmp_path / "out",
    )
    config = read_config(tmp_path / "out")
    assert (config.block_size, config.num_target_layers, config.target) == (7, 4, str(base["target"]))
    assert torch.equal(read_weights(tmp_path / "out")["fc.weight"], published.fc.weight.bfloat16())


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    """A drafter to fine-tune, and the settings of a run that gives no shape."""
    folder = tmp_path_factory.mktemp("plain")
    random_drafter(Target.from_pretrained(base["target"], "cpu"), intermediate_size=24).save_pretrained(folder)
    unshaped = {name: value for name, value in base.items() if name not in INHERITED}
    return unshaped | dict(init_from=folder, max_iters=1)


def test_a_shape_flag_adds_fresh_tensors_to_a_drafter_and_names_them(plain, tmp_path, capsys):
    shape = dict(layers=3, selector_rank=4, sliding_window=9)
    run(train_script(plain["init_from"]), **plain | shape | dict(max_iters=0), out_dir=tmp_path)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "start fresh" in line]
    old, new = load_file(plain["init_from"] / "model.safetensors"), load_file(tmp_path / "drafter/model.safetensors")
    assert set(line.rpartition(": ")[2].split(", ")) == new.keys() - old.keys() > {"layers.2.mlp.up_proj.weight"}
    assert all(torch.equal(new[name], old[name].bfloat16()) for name in old)
    config = read_config(tmp_path)
    assert (len(config.layer_types), config.selector_rank, config.sliding_window) == (3, 4, 9)
    run("train.py", out_dir=tmp_path, init_from="resume", **shape, max_iters=2)


@pytest.mark.parametrize(
    "name, value", dict(layers=1, intermediate_size=32, num_key_value_heads=4, target_layer_ids=[1]).items()
)
def test_a_shape_flag_that_would_lose_tensors_is_refused(plain, name, value, tmp_path):
    with pytest.raises(SystemExit, match=f"--{name}=.* would drop or resize .* keep its shape with --{name}="):
        run(train_script(plain["init_from"]), **plain | {name: value}, out_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_recipe_for_another_shape_is_refused_with_the_flags_that_make_it_fit(plain, tmp_path):
    (tmp_path / "recipe.py").write_text("layers = 1\nblock_size = 3\nwarmup = 0.5")
    given = {name: value for name, value in plain.items() if name != "warmup"} | dict(out_dir=tmp_path / "out")
    with pytest.raises(SystemExit, match="keep its shape with --layers=2"):
        run(train_script(tmp_path), str(tmp_path / "recipe.py"), **given)
    run(train_script(tmp_path), str(tmp_path / "recipe.py"), **given, layers=2)
    recorded = training.state.read_progress(tmp_path / "out").settings
    assert [recorded[name] for name in ("layers", "block_size", "intermediate_size", "warmup")] == [2, 3, 24, 0.5]


def test_an_fp16_target_leaves_the_drafter_the_range_for_its_gradients(base):
    target = Target.from_pretrained(base["target"], "cpu", torch.float16)
    drafter, ids = random_drafter(target, selector_rank=4).train(), torch.tensor([random_ids(30)])
    settings = dict(dtype="auto", optimizer="muon", muon_steps=3, weight_decay=0.0, codebook_boost=1.0)
    optimizer = Optimizer(drafter, Settings(**settings), Ranks("cpu"))
    loss, _ = drafter(*target.hidden_states(ids, drafter.config.target_layer_ids), ids, ids > 0)
    (5e5 * loss).backward()
    assert 65504 < max(parameter.grad.abs().max() for parameter in drafter.parameters()) < torch.inf
    optimizer.step(1e-3)
    assert all(parameter.isfinite().all() for parameter in drafter.parameters())


def test_epochs_or_minutes_set_the_length_and_bf16_keeps_fp32_weights(base, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(__spec__=Mock()))
    run("train.py", **base | dict(max_iters=None, dtype="bfloat16", epochs=1, wandb_project="p"), out_dir=tmp_path)
    assert log(tmp_path)[-1]["epoch"] == 1 and state(tmp_path)["fc.weight/weight"].dtype == torch.float32
    assert wandb.init.return_value.log.call_count == len(log_lines(tmp_path))
    run("train.py", **base | dict(max_iters=None, max_minutes=1e-6), out_dir=tmp_path, overwrite=True)
    assert log(tmp_path)[-1]["step"] == 1


@pytest.mark.parametrize(
    "change, cause",
    [
        (dict(data="nowhere.jsonl"), "nowhere.jsonl"),
        (dict(data=None, eval_data="typo.jsonl"), "typo.jsonl"),
        (dict(temperature=[0.5, -1]), "temperature"),
        (dict(export="first"), "export"),
        (dict(init_from="resume"), "no run to resume"),
        (dict(init_from="./nowhere"), "no drafter"),
        (dict(target="./nowhere"), "cannot load target"),
        (dict(kl_weight=2), "kl_weight"),
        (dict(rows_per_step=0), "rows_per_step"),
        (dict(block_size=1), "block_size"),
        (dict(row_length=10**12), "row_length"),
        (dict(tree_budget=30_000), "tree_budget"),
        (dict(learning_rate="1e999"), "learning_rate"),
        (dict(optimizer="sgd"), "optimizer"),
        (dict(target_layer_ids=[1, 9]), "target_layer_ids"),
    ],
)
def test_bad_settings_get_one_line(base, change, cause, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{cause}[^\n]*$"):
        run("train.py", **base | change, out_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_run_is_not_overwritten_nor_resumed_on_other_data(base, whole, tmp_path):
    before = files(whole)
    with pytest.raises(SystemExit, match="holds a run"):
        run("train.py", **base, out_dir=whole)
    (tmp_path / "other.json").write_text(base["data"].read_text().replace("Count", "Go up"))
    with pytest.raises(SystemExit, match="data has changed"):
        run("train.py", out_dir=whole, init_from="resume", data=tmp_path / "other.json")
    for name, value in dict(optimizer="muon", seed=1, row_length=64, epochs=9).items():
        with pytest.raises(SystemExit, match=f"{name} (cannot change|would have no effect)"):
            run("train.py", out_dir=whole, init_from="resume", **{name: value})
    with pytest.raises(SystemExit, match="data has changed"):
        run("train.py", **base | dict(data=tmp_path / "other.json"), out_dir=whole, prepare_only=True)
    with pytest.raises(SystemExit, match="not nanodflash's"):
        run("train.py", **base, out_dir=base["target"], overwrite=True)
    assert files(whole) == before


@pytest.mark.parametrize("change", [{}, dict(regenerate=True), dict(data=None, conversations=10**6)])
def test_showing_masks_is_quick_and_leaves_nothing(base, change, tmp_path, capsys):
    run("train.py", **base | change | dict(row_length=256, max_new_tokens=4), show_mask=True, out_dir=tmp_path)
    assert capsys.readouterr().out.count("\033[30;42m") == 3 and not list(tmp_path.iterdir())


def test_a_target_that_overflows_fails_the_trial(base, tmp_path, monkeypatch):
    real = Target.hidden_states
    monkeypatch.setattr(Target, "hidden_states", lambda *arguments: [states / 0 for states in real(*arguments)])
    evaluator = Mock(side_effect=lambda *_: {"tau_tree": 1, "rounds": [[1]]}, loss=lambda _: 1)
    monkeypatch.setattr(training.evaluate, "Evaluator", Mock(return_value=evaluator))
    with pytest.raises(SystemExit, match="not finite at the trial step"):
        run("train.py", **base, out_dir=tmp_path)


def test_publishing_leaves_the_chats_and_the_paths_behind(base, whole, tmp_path):
    run("tools/publish.py", out_dir=whole, folder=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    assert not any(str(base["target"].parent).encode() in content for content in files(tmp_path).values())
    assert exported_is(
        tmp_path, {f"{name}/weight": w for name, w in load_file(whole / "drafter/model.safetensors").items()}
    )
    with pytest.raises(SystemExit, match="already holds a drafter"):
        run("tools/publish.py", out_dir=whole, folder=tmp_path)
    run("tools/publish.py", out_dir=whole, folder=tmp_path, target="me/mine", license="mit", overwrite=True)
    card, best = (tmp_path / "README.md").read_text(), training.state.read_progress(whole).best_tau
    assert all(part in card for part in ("base_model: me/mine", f"{best:.2f} with a tree", "kl_weight", "vllm serve"))
    assert read_config(tmp_path).target == "me/mine"
    with pytest.raises(SystemExit, match="holds other files"):
        run("tools/publish.py", out_dir=whole, folder=whole)


def test_the_model_card_has_the_engines_tau_a_licence_and_the_datas_credit(base, whole, tmp_path):
    out, target = shutil.copytree(whole, tmp_path / "out"), shutil.copytree(base["target"], tmp_path / "target")
    (target / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    for name in (".target", "state/progress.json"):
        text = (out / name).read_text().replace(str(base["target"]), str(target))
        (out / name).write_text(text.replace(str(base["data"]), "hf:allenai/WildChat-1M:train"))
    run("tools/publish.py", out_dir=out, folder=tmp_path / "upload", credit="With thanks to {Ada}.")
    card = ModelCard.load(tmp_path / "upload/README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("apache-2.0", "text-generation")
    assert card.data.datasets == ["allenai/WildChat-1M"] and "ODC Attribution" in card.text and "{Ada}" in card.text
    assert "step 8 of 8. The run began from random weights" in card.text and "ignore its shortlist" in card.text

    # The engines' tau is that of decoding with a chain, on the config that they read.
    served = Drafter.from_pretrained(out, Target.from_pretrained(target, "cpu"), engines_config(out / "drafter"))
    prompts = training.evaluate.held_out_prompts(Corpus(out / "tokens"), base["eval_prompts"])
    rounds = [list(generate(served.target, served, ids, base["eval_tokens"], method="chain")) for ids in prompts]
    assert f"vLLM and SGLang: {tau([list(map(len, each)) for each in rounds]):.2f}" in card.text


def engines_config(folder):
    stored = json.loads((folder / "config.json").read_text())
    return DrafterConfig.from_json({key: value for key, value in stored.items() if key != "nanodflash"})
