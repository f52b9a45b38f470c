"""config/ddtree.py on a tiny random model, offline: write data, train on two ranks, sample, benchmark."""

import json

from scripts import log, run, torchrun
from tiny import greedy, save_target

from data import read_conversations
from data.render import encode_opening
from ddtree import generate
from model import Drafter
from target import Target

# Only the recipe's sizes are made small. Its layers, losses, noise and optimiser are those of the real run.
SMALL = dict(
    conversations=12, max_new_tokens=24, target_layer_ids=[0, 1, 2], mask_token_id=None, sliding_window=16,
    block_size=4, max_anchors=32, row_length=96, rows_per_step=2, epochs=20, eval_interval=1000, eval_prompts=2,
    eval_tokens=24,
)  # fmt: skip


def test_the_whole_story(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_target("target", "qwen3_5")  # Qwen3.6 in miniature, recurrent layers and all

    # The target invents prompts and answers them, and two ranks train a drafter on that.
    torchrun(1, 2, "config/ddtree.py", target="target", device="cpu", dtype="float32", **SMALL)
    last = log(tmp_path / "out")[-1]
    assert last["accuracy"][0] > 0.1 and last["kl"] > 0 and last["cap"] > 0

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
