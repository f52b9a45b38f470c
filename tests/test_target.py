import copy
import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, VOCAB, greedy, random_ids, save_target, text

from ddtree import generate
from target import Target, attention, decoder
from target.batch import Batch
from target.kept import KeptStates

LAYERS = [0, 2]


@pytest.fixture(scope="module", params=CONFIGS)
def target(request, tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), request.param), device="cpu")


def run_alone(target, tokens):
    output = target.model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return output.logits[0], torch.cat([output.hidden_states[i + 1][0] for i in LAYERS], dim=-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("weights", ["kernel", "kernel on bf16", "plain"])
def test_every_node_equals_its_path_run_alone(target, weights, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 7)
    model = copy.deepcopy(target.model).bfloat16().float() if "bf16" in weights else target.model
    target = Target(model, kernel=weights != "plain")
    assert bool(target.kernel) == (weights != "plain")
    rng = random.Random(0)
    text = rng.choices(range(4, VOCAB), k=17)
    target.prefill(text[::-1])  # must leave nothing behind
    logits, tapped = target.prefill(text, LAYERS)
    assert_close(logits[0], run_alone(target, text)[0][-1])
    assert_close(tapped, run_alone(target, text)[1])
    for nodes in (14, 1, 5, 6, 9):
        tokens = rng.choices(range(4, VOCAB), k=nodes)
        paths = [[0]]
        for node in range(1, nodes):
            paths.append([*rng.choice(paths[-2:]), node])  # deeper than the window, and branching
        ancestors = torch.tensor([[node in path for node in range(nodes)] for path in paths])
        positions = torch.tensor([len(text) + len(path) - 1 for path in paths])
        logits, tapped = target.verify(torch.tensor(tokens), positions, ancestors)
        for node, path in enumerate(paths):
            expected_logits, expected_tapped = run_alone(target, text + [tokens[i] for i in path])
            assert_close(logits[node], expected_logits[-1])
            assert_close(tapped[node], expected_tapped[-1])
        kept = [0, 1] if nodes == 5 else rng.choice(paths[nodes // 2 :])  # the first nodes leave no gap to close
        target.commit(kept)
        text += [tokens[i] for i in kept]


def test_packed_documents_equal_each_run_alone(target):
    lengths = [9, 20, 1, 9]
    input_ids = torch.randint(4, VOCAB, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    tapped, last = target.hidden_states(input_ids, LAYERS, torch.tensor(lengths))
    alone = [run_alone(target, document.tolist()) for document in input_ids[0].split(lengths)]
    assert_close(tapped[0], torch.cat([states for _, states in alone]))
    # The teacher is the head on these states, with no further norm.
    assert_close(target.softcap(target.head(last[0])), torch.cat([logits for logits, _ in alone]))


def test_a_batch_writes_what_generate_writes(target):
    rng = random.Random(1)
    jobs = [(rng.choices(range(4, VOCAB), k=length), new) for length, new in [(1, 9), (12, 3), (5, 14), (8, 1), (3, 6)]]
    batch, waiting, answers = Batch(target, rows=3, capacity=24), list(enumerate(jobs)), {}
    while waiting or len(batch):
        while waiting and len(batch) < 3:
            key, job = waiting.pop()
            batch.add(key, *job)
        answers.update(batch.step())
    assert answers == {key: greedy(target, *job) for key, job in enumerate(jobs)}


def test_a_batch_shares_the_starts_of_prompts_and_keeps_the_states_that_it_makes(target, monkeypatch, tmp_path):
    monkeypatch.setattr(target, "kept", KeptStates(tmp_path, target, [0, 2], 1.0))
    start = random.Random(2).choices(range(4, VOCAB), k=12)
    prompts = [start[:shared] + [5 + key, 6, 7] for key, shared in enumerate([12, 9, 12, 0, 4])]
    batch, waiting, answers = Batch(target, rows=2, capacity=24), list(enumerate(prompts)), {}
    while waiting or len(batch):
        while waiting and len(batch) < 2:
            key, prompt = waiting.pop(0)
            batch.add(key, prompt, 2 + key)
        answers.update(batch.step())
    assert answers == {key: greedy(target, prompt, 2 + key) for key, prompt in enumerate(prompts)}

    monkeypatch.setattr(target, "_run_documents", None)  # so the states can only be the kept ones
    texts = [prompt + answers[key] for key, prompt in enumerate(prompts)]
    kept = [target.hidden_states(torch.tensor([each]), [0, 2]) for each in texts]
    monkeypatch.undo()
    for each, states in zip(texts, kept, strict=True):
        for ours, made in zip(states, target.hidden_states(torch.tensor([each]), [0, 2]), strict=True):
            assert_close(ours[:, :-1], made[:, :-1])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.MambaConfig(), "mamba"),
        (transformers.BloomConfig(), "bloom"),
        (transformers.T5Config(), "t5 is not a causal"),
        (transformers.Llama4TextConfig(), "chunked_attention"),
        (transformers.Qwen3NextConfig(), "linear_attention"),
        (transformers.LlamaConfig(quantization_config=dict(quant_method="exl2")), "quantised with exl2"),
        (transformers.Gemma3TextConfig(use_bidirectional_attention=True), "bidirectional"),
        (transformers.LlamaConfig(quantization_config=dict(quant_method="awq")), "quantised"),
    ],
)
def test_inexact_targets_are_refused_before_their_weights_are_read(tmp_path, config, cause):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        Target.from_pretrained(tmp_path)


def test_a_missing_head_is_not_left_random(tmp_path):
    weights = load_file(save_target(tmp_path) / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks lm_head"):
        Target.from_pretrained(tmp_path)


def test_stop_tokens_come_from_the_generation_config(tmp_path):
    (save_target(tmp_path, "qwen3_5") / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    assert Target.from_pretrained(tmp_path).stop_ids == [7, 9, 2]  # and the end of a turn


def test_a_target_whose_tree_pass_is_wrong_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        attention.TreePass, "add_mask", lambda tree, window, *_: tree.masks.update({window: None})
    )  # so nodes see their siblings
    with pytest.raises(ValueError, match="tree pass differs"):
        Target.from_pretrained(save_target(tmp_path, "gpt2"), "cpu")


def test_a_sliding_layer_reads_its_window_and_not_the_whole_cache(tmp_path, monkeypatch):
    target = Target.from_pretrained(save_target(tmp_path, "mistral"), "cpu", kernel=False)
    spans, sdpa = [], attention.sdpa
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(
        attention, "sdpa", lambda q, k, *rest, **more: spans.append(k.shape[2]) or sdpa(q, k, *rest, **more)
    )
    prompt = random_ids(200)
    assert text(generate(target, None, prompt, 8, tree_budget=4, method="lookup")) == greedy(target, prompt, 8)
    assert max(spans) == 16 + 6 - 1
