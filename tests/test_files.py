"""Writing a file or a folder in one piece, reading shards, and the files of kept states."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import random_drafter, save_target

from checkpoint.files import read_weights
from common.files import replacing
from common.messages import Refusal
from target import Target
from target.kept import KeptStates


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


def test_kept_states_are_shared_by_ranks_within_a_limit_and_outlast_a_stop(tmp_path):
    target = Target.from_pretrained(save_target(tmp_path / "target"))

    def opened(rank):
        return KeptStates(tmp_path / "kept", target, [0], 1.5 * 8 * width * 4 / 2**30, rank)  # room for one document

    width = 2 * target.config.hidden_size
    first, second = list(range(9)), list(range(1, 10))
    states = torch.randn(9, width)
    opened(0).folder.mkdir(parents=True)
    (opened(0).folder / "rank0.bin").write_bytes(b"as an earlier release kept them")
    opened(0).add(first, states)
    opened(1).add(first, -states)
    opened(0).add(second, states)
    assert torch.equal(opened(1).get(first)[:8], states[:8]) and opened(1).get(second) is None
    [file] = [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert opened(0).get(first) is None
