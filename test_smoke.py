"""The whole story on a tiny random model, offline: write data, train on two ranks, sample, benchmark."""

import json

from scripts import TINY, log, run, torchrun
from tiny import greedy, save_target

from data import read_conversations
from data.render import encode_opening
from ddtree import generate
from model import Drafter
from target import Target


def test_the_whole_story(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_target("target", "qwen3_5")  # Qwen3.6 in miniature, recurrent layers and all

    # The target invents prompts and answers them, and two ranks train a drafter on that.
    recipe = dict(conversations=12, max_new_tokens=24, rows_per_step=2, max_anchors=32, chunk_anchors=32, max_iters=120)
    torchrun(1, 2, target="target", **TINY | recipe | dict(learning_rate=1e-2, eval_interval=120, eval_tokens=24))
    assert log(tmp_path / "out")[-1]["accuracy"][0] > 0.1

    # The drafter saves passes, and the text is the target's own.
    target = Target.from_pretrained("target", "cpu")
    drafter = Drafter.from_pretrained("out", target)
    conversation = next(read_conversations("out/conversations"))
    prompt = encode_opening(target.tokenizer, conversation)
    rounds = list(generate(target, drafter, prompt, 24, tree_budget=16))
    answer = greedy(target, prompt, 24)
    assert sum(rounds, []) == answer and len(rounds) < len(answer)

    # The scripts find that drafter, and its target.
    run("sample.py", prompt=conversation["messages"][0]["content"], max_new_tokens=24, device="cpu")
    assert capsys.readouterr().out.startswith(target.tokenizer.decode(answer[:-1]).rstrip("\ufffd"))
    run("bench.py", prompts=2, max_new_tokens=12, tree_budget=8, device="cpu")
    speeds = json.loads((tmp_path / "out/bench.json").read_text())["speed"]
    assert all(row["same text"] == row["n"] for row in speeds) and max(row["n"] for row in speeds) == 2
