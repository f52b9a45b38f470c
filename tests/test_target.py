import copy
import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, VOCAB, greedy, random_drafter, random_ids, save_target, text

from ddtree import generate
from target import Target, attention, decoder, fast, x86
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


@pytest.mark.parametrize("weights", ["packed", "packed from bf16", "plain", "by heads"])
def test_every_node_equals_its_path_run_alone(target, weights, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 7)
    if weights == "plain":  # as on a GPU or an Arm CPU
        monkeypatch.setattr(decoder, "can_pack", lambda weight: False)
    if weights == "by heads":  # as for a long text on an AMD CPU
        if not x86.can_pack(torch.empty(0)):
            pytest.skip("needs an x86 CPU")
        for name, value in dict(SHORTEST=0, QUERIES=range(999), STEP=12, cpu_suits=x86.onednn_runs).items():
            monkeypatch.setattr(x86, name, value)
    target = Target(copy.deepcopy(target.model).bfloat16().float() if "bf16" in weights else target.model)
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


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs an x86 CPU")
@pytest.mark.parametrize(
    ("odd", "kind"),
    [(2.0**-36, x86.HalfLinear), (2.0**-40, x86.PackedLinear), (1 + 2.0**-12, x86.PackedLinear)],
    ids=["fp16's smallest", "too small", "too fine"],
)
@pytest.mark.parametrize("width", [24, 1024], ids=["as it is", "padded"])
def test_packing_changes_no_bit_of_a_weight_or_an_input(odd, kind, width):
    weight = torch.randn(40, width, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[0, :2] = torch.tensor([7.0, odd])
    layer, x = x86.packed(weight), torch.eye(width) * (1 + 2.0**-15)
    assert isinstance(layer, kind)
    assert torch.equal(layer(x), weight.T * (1 + 2.0**-15))
    stored = weight.bfloat16()  # as it comes from a checkpoint on disk
    assert torch.equal(x86.packed(stored, dtype=torch.float32)(x), stored.float().T * (1 + 2.0**-15))


def test_packed_documents_equal_each_run_alone(target):
    lengths = [9, 20, 1, 9]
    input_ids = torch.randint(4, VOCAB, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    tapped, last = target.hidden_states(input_ids, LAYERS, torch.tensor(lengths))
    alone = [run_alone(target, document.tolist()) for document in input_ids[0].split(lengths)]
    assert_close(tapped[0], torch.cat([states for _, states in alone]))
    # The teacher is the head on these states, with no further norm.
    assert_close(target.cap(target.head(last[0])), torch.cat([logits for logits, _ in alone]))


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

    monkeypatch.setattr(target, "body", None)  # so the states can only be the kept ones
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
        (transformers.LlamaConfig(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "RoPE"),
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


@pytest.mark.skipif(not x86.can_pack(torch.empty(0)), reason="needs an x86 CPU")
@pytest.mark.parametrize("damage", ["missing", "failing"])
@pytest.mark.parametrize(
    "ops",
    [["quantized.linear_prepack_fp16"], ["quantized.linear_dynamic_fp16", "mkldnn._linear_pointwise"]],
    ids=["fp16", "both"],
)
def test_a_torch_without_the_private_ops_gives_the_same_text_and_says_so(ops, damage, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("no kernel")

    fail.default = fail.op = fail
    for op in ops:
        space, name = op.split(".")
        if damage == "missing":
            monkeypatch.setattr(torch.ops, space, object())
        else:
            monkeypatch.setattr(getattr(torch.ops, space), name, fail)
    x86._tell_missing.cache_clear()
    target, prompt = Target(Target.from_pretrained(save_target(tmp_path), "cpu").model.bfloat16().float()), [5, 6, 7]
    assert text(generate(target, random_drafter(target), prompt, 12, tree_budget=6)) == greedy(target, prompt, 12)
    assert x86.onednn_runs() == (len(ops) == 1)  # which long contexts ask
    assert capsys.readouterr().err.count("plainer ones are used") == len(ops)


@pytest.mark.skipif(not x86.can_pack(torch.empty(0)), reason="needs an x86 CPU")
@pytest.mark.parametrize("family", fast.FUSABLE)
def test_fused_layers_in_bf16_are_as_near_to_fp32_as_the_models_own(family, tmp_path, monkeypatch):
    if not x86.cpu_has("avx512_bf16"):  # plain products then stand for the packed ones
        monkeypatch.setattr(decoder, "can_pack", lambda weight: True)
        monkeypatch.setattr(x86, "PackedLinear", x86.PlainLinear)
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu", "bfloat16")
    ids = torch.randint(4, VOCAB, (1, 60), generator=torch.Generator().manual_seed(0))
    target.prefill(ids[0, :1])
    ours = target.verify(ids[0, 1:], torch.arange(1, 60), torch.ones(59, 59, dtype=torch.bool).tril())[0]
    assert all(isinstance(layer, fast.FusedLayer) for layer in target.decoder.body.layers)
    theirs, truth = (model(ids).logits[0, 1:] for model in (target.model, copy.deepcopy(target.model).float()))
    assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()


@pytest.mark.skipif(not x86.can_pack(torch.empty(0)), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    ("family", "stored", "shard"),
    [("llama", "bfloat16", "1GB"), ("qwen2", "bfloat16", "20KB"), ("qwen3", "float32", "1GB")],
)
def test_weights_left_on_disk_decode_alike_and_come_in_when_asked_for(family, stored, shard, tmp_path, monkeypatch):
    model = Target.from_pretrained(save_target(tmp_path / "first", family), "cpu", stored).model
    model.save_pretrained(tmp_path / "model", max_shard_size=shard)
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))  # the files count, not what this says
    whole, prompt = Target.from_pretrained(tmp_path / "model", "cpu"), list(range(5, 25))
    monkeypatch.setattr("target.info.LARGE", 0)
    lean = Target.from_pretrained(tmp_path / "model", "cpu")

    assert torch.equal(lean.prefill(prompt)[0], whole.prefill(prompt)[0])
    assert text(generate(lean, None, prompt, 12, method="lookup")) == greedy(whole, prompt, 12)
    assert lean.identity == whole.identity
    assert not any("proj.weight" in name for name, _ in lean.body.named_parameters())

    torch.testing.assert_close(lean.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    for target in (lean, whole):
        target.model.model.layers[0].mlp.down_proj.weight.mul_(-2)
    assert text(generate(lean, None, prompt, 12)) == greedy(whole, prompt, 12)


@pytest.mark.skipif(not x86.can_pack(torch.empty(0)), reason="needs an x86 CPU")
def test_a_target_on_disk_whose_tree_pass_is_wrong_is_refused_before_its_first_token(tmp_path, monkeypatch):
    monkeypatch.setattr("target.info.LARGE", 0)
    monkeypatch.setattr(
        attention.TreePass, "add_mask", lambda tree, window, *_: tree.masks.update({window: None})
    )  # so nodes see their siblings
    with pytest.raises(ValueError, match="tree pass differs"):
        next(generate(Target.from_pretrained(save_target(tmp_path), "cpu"), None, [5, 6], 4))


def test_a_sliding_layer_reads_its_window_and_not_the_whole_cache(tmp_path, monkeypatch):
    target, spans, sdpa = Target.from_pretrained(save_target(tmp_path, "mistral"), "cpu"), [], attention.sdpa
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(
        attention, "sdpa", lambda q, k, *rest, **more: spans.append(k.shape[2]) or sdpa(q, k, *rest, **more)
    )
    prompt = random_ids(200)
    assert text(generate(target, None, prompt, 8, tree_budget=4, method="lookup")) == greedy(target, prompt, 8)
    assert max(spans) == 16 + 6 - 1


@pytest.mark.skipif(not x86.can_pack(torch.empty(0)), reason="needs an x86 CPU")
def test_batches_and_decoding_share_one_packed_copy(tmp_path, monkeypatch):
    target = Target.from_pretrained(save_target(tmp_path), "cpu")
    Batch(target, 2, 16)
    monkeypatch.setattr(fast, "packed", lambda *_: pytest.fail("packed again"))
    Batch(target, 3, 16)
    assert text(generate(target, None, [5, 6], 4)) == greedy(target, [5, 6], 4)
