"""The config keys and tensors that vLLM 0.35.0 and SGLang 1.0.1 load. They were read from both engines' sources.

Both parse config.json with transformers' AutoConfig. SGLang skips a tensor whose name it does not know.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tiny import VOCAB, save_target
from transformers import AutoConfig, Qwen3Config

from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.drafter import new_drafter
from checkpoint.files import read_config
from target import Target

SHAPE = dict(
    block_size=5, layer_types=[FULL, FULL], target_layer_ids=[0, 1, 2], mask_token_id=3, intermediate_size=40,
    num_attention_heads=6, num_key_value_heads=2, head_dim=8,
)  # fmt: skip
DFLASH2 = dict(selector_rank=4, selector_top_k=4, conv_kernel_size=2, conv_group_size=16)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), "qwen3_5"), "cpu")


def save(target, folder, **choices):
    """Save as training does, and return the config as the engines see it."""
    drafter = new_drafter(DrafterConfig.for_target(target, **SHAPE | choices), target)
    drafter.save_pretrained(folder, torch.bfloat16)
    assert read_config(folder) == drafter.config
    return AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("architecture, extra", [("DFlashDraftModel", {}), ("DFlash2DraftModel", DFLASH2)])
def test_config_keys(target, tmp_path, architecture, extra):
    config = save(target, tmp_path, **extra)
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "architectures": [architecture],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": 32,
        "vocab_size": VOCAB,
        "num_target_layers": 4,
        "block_size": 5,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "full_attention"],
        "use_sliding_window": False,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "intermediate_size": 40,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e7,
        "max_position_embeddings": 1024,
        # SGLang turns on the convolutions and the selector if their keys are there, whatever the architecture.
        "dflash_config": {"target_layer_ids": [0, 1, 2], "mask_token_id": 3, "block_size": 5, **extra},
        "nanodflash": {"format": 1, "target": target.name, "target_identity": target.identity, "shortlist": 0},
    }
    assert type(config) is Qwen3Config
    assert config.rope_parameters == {"rope_type": "default", "rope_theta": 1e7}  # the target rotates half a head


@pytest.mark.parametrize("is_causal", [None, False, True])
def test_the_window_and_causality_reach_the_engines(target, tmp_path, is_causal):
    config = save(target, tmp_path, layer_types=[SLIDING, FULL], sliding_window=7, is_causal=is_causal)
    assert (config.layer_types, config.sliding_window) == (["sliding_attention", "full_attention"], 7)
    assert getattr(config, "is_causal", None) is is_causal  # when it is absent, both go by the layer's type


@pytest.mark.parametrize("extra", [{}, DFLASH2], ids=["dflash", "dflash2"])
def test_tensor_names_and_shapes(target, tmp_path, extra):
    save(target, tmp_path, **extra)
    expected = {"fc.weight": (32, 3 * 32), "hidden_norm.weight": (32,), "norm.weight": (32,)}
    layer = {
        "input_layernorm.weight": (32,),
        "self_attn.q_proj.weight": (48, 32),
        "self_attn.k_proj.weight": (16, 32),
        "self_attn.v_proj.weight": (16, 32),
        "self_attn.o_proj.weight": (32, 48),
        "self_attn.q_norm.weight": (8,),
        "self_attn.k_norm.weight": (8,),
        "post_attention_layernorm.weight": (32,),
        "mlp.gate_proj.weight": (40, 32),
        "mlp.up_proj.weight": (40, 32),
        "mlp.down_proj.weight": (32, 40),
    }
    if extra:
        for conv in ("attention_conv", "mlp_conv"):
            layer |= {f"{conv}.base_kernel": (2, 2, 32), f"{conv}.kernel_projection.weight": (8, 32)}
        expected |= {
            "candidate_selector.predecessor_codebook": (VOCAB, 4),
            "candidate_selector.successor_codebook": (VOCAB, 4),
            "candidate_selector.hidden_projection.weight": (4, 32),
        }
    expected |= {f"layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    assert {name: tensor.shape for name, tensor in load_file(tmp_path / "model.safetensors").items()} == expected


def test_a_new_drafter_takes_raw_embeddings_and_states_its_softcap(tmp_path):
    gemma = Target.from_pretrained(save_target(tmp_path / "target", "gemma3_text"), "cpu")
    nested = save(gemma, tmp_path / "drafter", **DFLASH2).dflash_config
    assert "input_embedding_scale" not in nested
    assert nested["final_logit_softcapping"] == 5.0


@pytest.mark.parametrize("width, gpus", [(1024, 8), (2560, 4), (3072, 8), (3584, 4), (4096, 8), (5120, 8)])
def test_default_heads_split_over_gpus(target, monkeypatch, width, gpus):
    wide = SimpleNamespace(hidden_size=width, head_dim=128, num_hidden_layers=36, vocab_size=VOCAB)
    wide.max_position_embeddings = 1024
    monkeypatch.setattr(target, "config", wide)
    config = DrafterConfig.for_target(target)
    assert config.num_attention_heads % gpus == 0
    assert config.num_key_value_heads % gpus == 0 or gpus % config.num_key_value_heads == 0


@pytest.mark.parametrize("top_k, served", [(1, 1), (3, 2), (4, 4), (128, 4)])
def test_the_engines_get_a_selector_that_they_take_and_we_keep_ours(target, tmp_path, top_k, served):
    config = save(target, tmp_path, selector_rank=4, selector_top_k=top_k)
    assert config.dflash_config["selector_top_k"] == served and read_config(tmp_path).selector_top_k == top_k


def test_saving_says_where_llama_cpp_will_not_run_a_drafter_as_trained(target, tmp_path, capsys):
    assert save(target, tmp_path / "sliding", layer_types=[SLIDING] * 2, sliding_window=7).is_causal is True
    save(target, tmp_path / "told", layer_types=[SLIDING, FULL], sliding_window=7, is_causal=False)
    assert "llama.cpp" not in capsys.readouterr().err
    save(target, tmp_path / "mixed", layer_types=[SLIDING, FULL], sliding_window=7)
    assert "llama.cpp has one flag" in capsys.readouterr().err
    save(Target.from_pretrained(save_target(tmp_path / "gpt2", "gpt2"), "cpu"), tmp_path / "other")
    assert "does not tap the layers of a gpt2" in capsys.readouterr().err


@pytest.mark.parametrize("extra", [{}, dict(selector_rank=4, selector_top_k=48)])
def test_as_served_is_what_config_json_says_without_our_own_keys(target, tmp_path, extra):
    save(target, tmp_path, shortlist=64, **extra)
    stored = json.loads((tmp_path / "config.json").read_text())
    stored["nanodflash"] = {"target": target.name, "target_identity": target.identity}
    assert read_config(tmp_path).as_served() == DrafterConfig.from_json(stored) != read_config(tmp_path)
