"""Writing a file or a folder in one piece, and reading shards."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import random_drafter, save_target

from checkpoint.files import read_weights
from common.files import replacing
from common.messages import Refusal
from target import Target


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_draft_takes_its_place_only_once_it_is_whole(tmp_path, whole_folder):
    def write(text, fails=False):
        with replacing(tmp_path if whole_folder else tmp_path / "a") as draft:
            (draft / "a" if whole_folder else draft).write_text(text)
            assert (tmp_path / "a").read_text() == "old"
            if fails:
                raise KeyboardInterrupt

    for name in "ab":
        (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write("half", fails=True)
    assert texts(tmp_path) == {"a": "old", "b": "old"}
    write("new")
    assert texts(tmp_path) == {"a": "new", "b": "old"}


def test_shards_are_read_whole_and_a_missing_one_is_named(tmp_path):
    random_drafter(Target.from_pretrained(save_target(tmp_path / "target"))).save_pretrained(tmp_path / "whole")
    weights = load_file(tmp_path / "whole/model.safetensors")
    shard_of = {name: f"part{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    torch.testing.assert_close(read_weights(tmp_path), weights, atol=0, rtol=0)
    (tmp_path / "part1.safetensors").unlink()
    with pytest.raises(Refusal, match="part1.safetensors"):
        read_weights(tmp_path)
