"""Other trainers' drafters: each key is honoured or refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_model import assert_agrees, zlab_class
from tiny import VOCAB, random_drafter, save_target
from transformers import AutoConfig

from checkpoint.config import FULL, SLIDING
from checkpoint.files import read_config, weight_files
from checkpoint.locate import BUNDLED
from model import Drafter
from target import Target

YARN = dict(factor=16.0, original_max_position_embeddings=8)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), "qwen3"), "cpu")


def published(target, folder, nested=(), **top):
    random_drafter(target, layer_types=[FULL, FULL], sliding_window=None, rope_theta=100.0).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"].update(nested)
    del config["nanodflash"]
    (folder / "config.json").write_text(json.dumps(config | top))
    return folder


SLIDES = dict(layer_types=[SLIDING] * 2, use_sliding_window=True, sliding_window=4)
BY_DEPTH = dict(layer_types=None, use_sliding_window=True, sliding_window=4, max_window_layers=1)


@pytest.mark.parametrize(
    "nested, top, in_zlabs_words",
    [
        (dict(causal=True), {}, dict(is_causal=True)),
        (dict(causal_head=True), {}, dict(is_causal=True)),
        (dict(causal_head=False), {}, {}),
        (dict(causal=False), SLIDES, SLIDES | dict(is_causal=False)),
        (dict(use_swa=True, swa_window_size=4), {}, SLIDES | dict(is_causal=False)),
        ({}, BY_DEPTH, BY_DEPTH),
        ({}, dict(rope_scaling=dict(YARN, type="yarn")), dict(rope_scaling=dict(YARN, rope_type="yarn"))),
        ({}, *[dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=100.0))] * 2),
        (dict(sample_from_anchor=False, attention_value_scale=1.0), dict(no_rope_layers=[1, 1]), {}),
    ],
)
def test_a_key_is_honoured_and_survives_fine_tuning(target, nested, top, in_zlabs_words, tmp_path):
    theirs = zlab_class("dflash").from_pretrained(published(target, tmp_path / "theirs", **in_zlabs_words))
    folder = published(target, tmp_path / "given", nested, **top)
    assert_agrees(Drafter.from_pretrained(folder, target), theirs)
    Drafter.from_pretrained(folder, target, read_config(folder).retargeted(target)).save_pretrained(tmp_path / "tuned")
    assert_agrees(Drafter.from_pretrained(tmp_path / "tuned", target), theirs)
    assert_agrees(Drafter.from_pretrained(folder, target), zlab_class("dflash").from_pretrained(tmp_path / "tuned"))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "key, value",
    dict(
        sample_from_anchor=True, partial_rotary_factor=0.5, is_neox_style=False, rope_is_neox_style=False,
        no_rope_layers=[1, 0], attention_value_scale=0.7, use_gemma_norm=True, projector_type="domino",
        hidden_act="gelu", mlp_bias=True, draft_vocab_size=100, speculators_model_type="dflash",
        rope_type="dynamic", architectures=["DSparkDraftModel"],
    ).items(),
)  # fmt: skip
def test_a_key_that_we_do_not_run_is_refused_by_name(target, key, value, nested, tmp_path):
    top = dict(rope_scaling={"type": value}) if key == "rope_type" else {key: value}
    with pytest.raises(ValueError, match=key) as error:
        read_config(published(target, tmp_path, {key: value}) if nested else published(target, tmp_path, **top))
    assert "damaged" not in str(error.value)


def test_an_unknown_key_gets_a_notice_and_other_kinds_of_drafter_a_refusal(target, tmp_path, capsys):
    weights = load_file(published(target, tmp_path, dict(new_idea=3)) / "model.safetensors")
    Drafter.from_pretrained(tmp_path, target)
    assert "new_idea" in capsys.readouterr().err
    save_file(weights | {"markov_head.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="kind of drafter .* markov_head"):
        Drafter.from_pretrained(tmp_path, target)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match="mask_embedding.pt"):
        Drafter.from_pretrained(tmp_path, target)


def test_weights_in_shards(target, tmp_path):
    theirs = zlab_class("dflash").from_pretrained(published(target, tmp_path / "whole"))
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert not (tmp_path / "shards" / "model.safetensors").exists()
    assert_agrees(Drafter.from_pretrained(tmp_path / "shards", target), theirs)


def test_a_selector_gains_rows_for_added_tokens(target, tmp_path):
    old = random_drafter(target, selector_rank=4)
    old.save_pretrained(tmp_path / "drafter")
    larger = Target.from_pretrained(save_target(tmp_path / "larger", "qwen3", vocab_size=VOCAB + 2), "cpu")
    new = Drafter.from_pretrained(tmp_path / "drafter", larger, old.config.retargeted(larger))
    codebook = new.candidate_selector.successor_codebook
    assert torch.equal(codebook[:VOCAB], old.candidate_selector.successor_codebook) and not codebook[VOCAB:].any()


def test_attention_biases_as_in_the_drafters_for_gpt_oss(target, tmp_path):
    config = AutoConfig.from_pretrained(published(target, tmp_path / "plain"), attention_bias=True)
    theirs = zlab_class("dflash")(config).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = Drafter.from_pretrained(tmp_path / "theirs", target)
    assert_agrees(ours, theirs)
    ours.save_pretrained(tmp_path / "ours")
    assert_agrees(ours, zlab_class("dflash").from_pretrained(tmp_path / "ours"))


def test_a_published_drafter_for_gemma_4_takes_the_targets_scaled_embeddings_and_ours_the_raw_rows(tmp_path):
    gemma = Target.from_pretrained(save_target(tmp_path / "target", "gemma4"), "cpu")
    ids = torch.arange(4, 9)
    rows = gemma.embedding.weight[ids]
    ours = Drafter.from_pretrained(published(gemma, tmp_path / "stated"), gemma)
    assert ours.config.input_embedding_scale == 1

    stored = json.loads((tmp_path / "stated" / "config.json").read_text())
    del stored["dflash_config"]["input_embedding_scale"]
    (tmp_path / "stated" / "config.json").write_text(json.dumps(stored))
    silent = Drafter.from_pretrained(tmp_path / "stated", gemma)
    torch.testing.assert_close(rows * silent.config.input_embedding_scale, gemma.model.get_input_embeddings()(ids))
    silent.save_pretrained(tmp_path / "tuned")
    assert read_config(tmp_path / "tuned") == silent.config


def test_the_bundled_drafter_is_found_by_its_name_from_any_folder(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "pretrained/smollm2-135m"
    assert read_config(name) == read_config(BUNDLED) and weight_files(name) == [str(BUNDLED / "model.safetensors")]
    assert read_config(published(target, tmp_path / name)) == read_config(name)  # a folder of that name comes first


def test_a_loaded_drafter_does_not_change_with_its_file(target, tmp_path):
    file = published(target, tmp_path) / "model.safetensors"
    drafter = Drafter.from_pretrained(tmp_path, target)
    before = drafter.fc.weight.clone()
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(drafter.fc.weight, before)
