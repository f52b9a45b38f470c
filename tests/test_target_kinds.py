"""Other families, adapters, edits and quantised weights: each gives the text of `generate`, or is refused."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny import (
    CHATML,
    EYES,
    HYBRID,
    LLAMA,
    OTHERS,
    QWEN_EYES,
    byte_tokenizer,
    greedy,
    random_drafter,
    random_ids,
    save_target,
    text,
)
from torch._subclasses import FakeTensorMode

from common.devices import cpu_has, pick_device, pick_dtype
from common.messages import Refusal
from ddtree import generate
from target import Target
from target.batch import Batch
from target.info import read_info
from target.stops import find_stop_ids

PROMPT = random_ids(20)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("base"))


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "target")


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def decode(target):
    return text(generate(target, random_drafter(target), PROMPT, 10, tree_budget=6))


def assert_decodes_writes_and_teaches(target, tolerance=1e-4):
    answer = decode(target)
    assert answer == greedy(target, PROMPT, 10)
    batch, written = Batch(target, rows=2, capacity=32), []
    batch.add("key", PROMPT, 10)
    while not written:
        written = batch.step()
    assert written == [("key", answer)]
    ids = torch.tensor([PROMPT])
    last = target.hidden_states(ids, [1])[1].requires_grad_()
    teacher = target.softcap(torch.nn.functional.linear(last, target.head.weight, target.head.bias))
    torch.testing.assert_close(teacher, target.model(ids).logits, atol=tolerance, rtol=tolerance)
    target.head(last).sum().backward()
    assert last.grad.any()
    return answer


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_come_in_by_the_check(family, tmp_path):
    assert_decodes_writes_and_teaches(Target.from_pretrained(save_target(tmp_path, family), "cpu"))


MUSE = dict(
    text_config=dict(LLAMA, sliding_window=12), out_hidden_size=64, projector_hidden_size=16,
    vision_config=dict(EYES, num_hidden_layers=1, num_attention_heads=2),
)  # fmt: skip


@pytest.mark.parametrize(("family", "changes"), [("muse_glimmer", MUSE), ("hyperclovax", dict(logits_scaling=0.25))])
def test_logits_that_a_config_key_scales(family, changes, tmp_path):
    assert_decodes_writes_and_teaches(Target.from_pretrained(save_target(tmp_path, family, **changes), "cpu"))


LONGROPE = dict(rope_type="longrope", short_factor=[1.5] * 8, long_factor=[9.0] * 8, factor=32.0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=32, num_attention_heads=2)),
        ("llama", dict(rope_parameters=LONGROPE | dict(original_max_position_embeddings=32))),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=8.0), max_position_embeddings=32)),
    ],
)
def test_the_context_ends_where_rope_would_change(family, changes, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family, **changes), "cpu")
    target.model.generation_config.eos_token_id = None
    answer = greedy(target, PROMPT, 20)[:12]  # which leaves the model's RoPE in its long state
    drafter = random_drafter(target)
    assert text(generate(target, drafter, PROMPT, 99, tree_budget=64)) == answer
    decoder = target.decoder
    assert text(generate(target, drafter, PROMPT, 99)) == answer
    assert target.decoder is decoder  # a pass is no edit of the model
    with pytest.raises(Refusal, match="context 32"):
        generate(target, drafter, random_ids(32))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("diffllama", {}, "tree pass differs"),
        ("doge", {}, "do not run a tree"),
        ("llama", {"sliding_window": 40}, "sliding"),
    ],
)
def test_what_the_config_does_not_show_is_refused_by_the_check(family, changes, cause, tmp_path):
    with pytest.raises(Refusal, match=cause):
        Target.from_pretrained(save_target(tmp_path, family, **changes), "cpu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_check_tells_rounding_from_state_outside_attention(dtype, tmp_path):
    model = Target.from_pretrained(save_target(tmp_path, "qwen3_moe"), "cpu", dtype).model
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.raises(Refusal, match="tree pass differs"):
        Target(model)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_fast_path_that_is_slightly_wrong_is_left(family, tmp_path, monkeypatch, capsys):
    for module in ("kernel", "target"):
        monkeypatch.setattr(f"fast.{module}.narrowest", lambda weight: weight.detach() * 1.001)
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu")
    logits = target.model(torch.tensor([PROMPT])).logits[0, -1:]
    torch.testing.assert_close(target.prefill(PROMPT)[0], logits, atol=1e-4, rtol=0)
    assert "Decoding with PyTorch, which is slower" in capsys.readouterr().err


def test_a_model_without_values_can_be_a_target(base):
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
            assert Target(model).head.weight.untyped_storage() is model.lm_head.weight.untyped_storage()
            assert Target(model.requires_grad_(False)).head is model.lm_head


def test_changes_in_place_are_followed(base):
    target = Target.from_pretrained(base, "cpu")
    model, strength = target.model, [3.0]
    changes = [
        lambda: model.model.layers[0].mlp.down_proj.weight.data.mul_(-1),
        lambda: model.set_output_embeddings(torch.nn.Linear(32, 260)),
        lambda: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
        lambda: model.model.layers[2].mlp.up_proj.register_forward_hook(lambda _, __, out: out * strength[0]),
        lambda: strength.insert(0, -3.0),
    ]
    answers = [text(generate(target, None, PROMPT, 10))]
    for change in changes:
        change()
        answers.append(text(generate(target, None, PROMPT, 10)))
        assert answers[-1] == greedy(target, PROMPT, 10) != answers[-2]
    assert target.head.weight.is_set_to(model.lm_head.weight) and target.head.bias.is_set_to(model.lm_head.bias)


def decode_plainly(target, limit=10):
    return text(generate(target, None, PROMPT, limit))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mistral", "sliding_window", 3),
        ("llama", "num_hidden_layers", 3),
        ("gemma3", "sliding_window", 3),  # in the nested text config
        ("gemma4", "sliding_window", 3),
        ("gemma2", "final_logit_softcapping", 1.0),
        ("granite", "logits_scaling", 0.5),
    ],
)
def test_an_edit_to_the_config_is_followed(family, key, value, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu")
    before = target.prefill(PROMPT)[0]
    setattr(target.model.config.get_text_config(), key, value)
    assert decode_plainly(target) == greedy(target, PROMPT, 10)
    logits = target.model(torch.tensor([PROMPT])).logits[:, -1]
    torch.testing.assert_close(target.prefill(PROMPT)[0], logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(before, logits, atol=1e-3)


def test_an_edit_that_the_model_ignores_is_ignored_and_one_that_cannot_be_followed_is_refused(base, capsys):
    target = Target.from_pretrained(base, "cpu")
    before = decode_plainly(target)
    target.model.config.rms_norm_eps = 1.0  # the norms keep their own
    target.model.generation_config.num_beams = 2
    assert decode_plainly(target) == before
    notices = capsys.readouterr().err
    assert "beam_search, which is ignored" in notices and "slower" not in notices
    target.model.config.use_bidirectional_attention = True
    for _ in range(2):
        with pytest.raises(Refusal, match="bidirectional"):
            decode_plainly(target)


def test_edits_to_the_stop_tokens_and_the_context_length_are_followed(base):
    target = Target.from_pretrained(base, "cpu")
    answer = decode_plainly(target)
    target.model.generation_config.eos_token_id = answer[4]
    assert decode_plainly(target) == greedy(target, PROMPT, 10) == answer[:5]
    target.model.generation_config = transformers.GenerationConfig()
    assert target.stop_ids == []
    target.model.config.max_position_embeddings = len(PROMPT) + 7
    assert decode_plainly(target) == answer[:7]

    target.stop_ids = [answer[1]]  # which holds, whatever the config says afterwards
    target.model.generation_config.eos_token_id = answer[0]
    assert decode_plainly(target) == answer[:2]


def damage_checkpoint(folder, how):
    file = folder / "model.safetensors"
    if how == "overwritten":
        overwrite_in_place(folder)
    elif how == "deleted":
        file.unlink()
    else:
        save_target(folder / "new", initializer_range=0.3).joinpath("model.safetensors").replace(file)


@pytest.mark.parametrize("how", ["overwritten", "replaced", "deleted"])
def test_a_loaded_target_does_not_depend_on_its_files(how, folder):
    expected = greedy(Target(load(folder)), PROMPT, 10)
    target = Target.from_pretrained(folder, "cpu")
    damage_checkpoint(folder, how)
    assert decode_plainly(target) == expected


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ImportError("this layer needs `pip install kernels`"), "package is missing.*pip install kernels"),
        (RuntimeError("no kernel for this dtype"), "own forward fails.*no kernel for this dtype"),
    ],
)
def test_an_error_in_the_models_own_forward_is_not_blamed_on_the_tree(error, cause, base):
    def fail(*_):
        raise error

    model = load(base)
    model.model.layers[1].mlp.forward = fail
    with pytest.raises(Refusal, match=cause) as refusal:
        Target(model)
    assert "tree" not in str(refusal.value)


def test_a_gpu_kernel_that_an_old_transformers_calls_on_the_cpu_is_named(tmp_path, monkeypatch):
    def triton_kernel(*_, **__):
        raise RuntimeError("0 active drivers")

    monkeypatch.setitem(sys.modules, "fla", object())
    monkeypatch.setattr("target.check.transformers.__version__", "5.17.0")
    monkeypatch.setattr("transformers.models.qwen3_5.modeling_qwen3_5.torch_chunk_gated_delta_rule", triton_kernel)
    with pytest.raises(Refusal, match="GPU kernels of flash-linear-attention even on cpu.*transformers>="):
        Target.from_pretrained(save_target(tmp_path, "qwen3_5"), "cpu")


def test_identity_is_of_the_weights(base, folder):
    identity = Target.from_pretrained(base, "cpu").identity
    assert Target.from_pretrained(folder, "cpu", "bfloat16").identity == identity
    for name in ("lm_head.weight", "model.norm.weight", "model.embed_tokens.weight"):
        model = load(base)
        model.get_parameter(name).data[-1] += 0.1
        assert Target(model).identity != identity


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("modules", [["q_proj", "v_proj"], ["up_proj", "lm_head", "embed_tokens"]], ids=" ".join)
def test_an_adapter_is_a_target(modules, base, tmp_path):
    peft = pytest.importorskip("peft")
    plain = Target.from_pretrained(base, "cpu")
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=4, init_lora_weights=False, target_modules=modules))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    (tmp_path / "chat_template.jinja").write_text("tuned" + CHATML)
    target, loaded = Target(model), Target.from_pretrained(tmp_path, "cpu")
    assert assert_decodes_writes_and_teaches(target) == decode(loaded) != decode(plain)
    assert target.identity == loaded.identity != plain.identity
    assert (loaded.name, loaded.tokenizer.chat_template) == (str(tmp_path), "tuned" + CHATML)
    torch.testing.assert_close(target.embedding.weight[PROMPT], model.get_input_embeddings()(torch.tensor(PROMPT)))
    with model.disable_adapter():
        assert decode(target) == decode(plain)


def save_compressed(model, folder, ignore):
    library = pytest.importorskip("compressed_tensors")
    recipe = library.QuantizationConfig(config_groups={"W8A16": ["Linear"]}, ignore=ignore)
    library.quantization.apply_quantization_config(model, recipe)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.unflatten(1, (layer.weight_scale.shape[1], -1))
            layer.weight_scale.data = groups.abs().amax(2) / 127
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def overwrite_in_place(folder):
    for file in folder.glob("*.safetensors"):
        with file.open("r+b") as opened:
            size = file.stat().st_size
            opened.seek(size // 2)
            opened.write(bytes(size - size // 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("naming", ["full paths", "patterns"])
def test_a_quantised_multimodal_checkpoint_keeps_the_layers_that_it_lists_unquantised(naming, tmp_path):
    text_config = dict(HYBRID, hidden_size=128, intermediate_size=128, num_attention_heads=8, linear_value_head_dim=32)
    eyes = dict(QWEN_EYES, out_hidden_size=128)
    base = save_target(tmp_path / "base", "qwen3_5", text_config=text_config, vision_config=eyes)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    ignore = ["lm_head", "re:.*visual.*", "re:.*in_proj_a$"]
    if naming == "full paths":
        ignore[2:] = [name for name, _ in model.named_modules() if name.endswith("in_proj_a")]
    save_compressed(model, tmp_path, ignore)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([PROMPT]), max_new_tokens=10, do_sample=False)[0, len(PROMPT) :].tolist()
    assert assert_decodes_writes_and_teaches(Target.from_pretrained(tmp_path, "cpu"), 1e-3) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["nf4", "nf4 with the head", "int8", "compressed-tensors"])
def test_a_quantised_checkpoint_is_a_target(scheme, tmp_path, capsys):
    sizes = dict(hidden_size=128, intermediate_size=128, head_dim=32, vocab_size=288)  # NF4's bf16 kernel takes 32s
    base = save_target(tmp_path / "base", **sizes, initializer_range=0.1)
    if scheme == "compressed-tensors":
        save_compressed(load(base), tmp_path, ignore=["lm_head"])
    else:
        pytest.importorskip("bitsandbytes")
        settings = dict(load_in_8bit=True) if scheme == "int8" else dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        config = transformers.BitsAndBytesConfig(**settings, llm_int8_skip_modules=[] if "head" in scheme else None)
        load(base, quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    target = Target.from_pretrained(tmp_path, "cpu")
    assert not target.kernel
    notices = capsys.readouterr().err
    assert ("the text may differ" in notices) == (scheme == "int8")
    is_full_size = target.body.layers[0].mlp.up_proj.weight.is_floating_point()
    assert ("as much memory as the unquantised" in notices) == is_full_size == (scheme == "compressed-tensors")
    rounds_logits = "head" in scheme and cpu_has("avx512_bf16")  # there bitsandbytes multiplies in bf16
    answer = assert_decodes_writes_and_teaches(target, 2e-2 if rounds_logits else 1e-4)
    assert target.identity == Target.from_pretrained(tmp_path, "cpu").identity
    overwrite_in_place(tmp_path)
    assert decode(target) == answer
    with pytest.raises(Refusal, match="quantised"):
        Target(target.model, compile=True)


def load_and_compare_info(folder):
    info, target = read_info(folder), Target.from_pretrained(folder, "cpu")
    facts = [(each.stop_ids, each.max_length, each.tokenizer.chat_template) for each in (info, target)]
    assert facts[0] == facts[1]
    return target


def test_every_end_of_a_turn_stops(folder):
    edit(folder / "generation_config.json", eos_token_id=9)
    edit(folder / "config.json", eos_token_id=[0, 77])  # the second is an ordinary token
    (folder / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", " <|spare|>"))
    assert load_and_compare_info(folder).stop_ids == [9, 0, 2, 3]


@pytest.mark.parametrize(
    "reasoning",
    [
        "{% if m.thinking %}{{ m.thinking }}<|im_end|>{% endif %}",
        "{% if m.reasoning %}{{ m.reasoning }}<|im_end|>{% endif %}",
        "{% for call in m.tool_calls %}{{ m.reasoning_content }}<|im_end|>{{ call.function.name }}{% endfor %}",
    ],
)
def test_a_token_that_also_ends_the_reasoning_stops_only_if_the_generation_config_says_so(reasoning):
    tokenizer = byte_tokenizer()  # whose eos_token is that token too
    tokenizer.chat_template = CHATML.replace("{{ m.content }}", reasoning + "{{ m.content }}")
    config = transformers.LlamaConfig(eos_token_id=2)
    for listed in ([0], [0, 2]):
        assert find_stop_ids(config, transformers.GenerationConfig(eos_token_id=listed), tokenizer) == listed


@pytest.mark.parametrize(
    ("name", "closing", "stops"), [("gptoss", "<|end|>", []), ("qwen3", "<|im_end|>", ["<|im_end|>"])]
)
def test_real_reasoning_templates_add_their_end_of_turn_only_where_it_ends_the_turn(name, closing, stops):
    template = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja"
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>", "extra_special_tokens": [closing]})
    tokenizer.chat_template = template.read_text("utf-8").replace("<|return|>", closing)  # as Unsloth's gpt-oss has it
    found = find_stop_ids(transformers.LlamaConfig(eos_token_id=0), transformers.GenerationConfig(), tokenizer)
    assert tokenizer.convert_ids_to_tokens(found) == ["<|endoftext|>", *stops]


def test_settings_that_an_old_checkpoint_keeps_in_its_config_hold(folder, capsys):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=77, repetition_penalty=1.5, num_beams=4)
    target = load_and_compare_info(folder)
    assert (target.stop_ids, target.model.generation_config.repetition_penalty) == ([77, 2], 1.5)
    assert "asks for beam_search" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_kept_for_the_processor_is_found(file, folder):
    (folder / "chat_template.jinja").unlink()
    edit(folder / file, chat_template=CHATML)
    assert load_and_compare_info(folder).tokenizer.chat_template == CHATML


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        (dict(rope_type="yarn", original_max_position_embeddings=1024), 4096),
        (dict(rope_type="yarn", original_max_position_embeddings=256), 1024),
        (dict(rope_type="linear"), 4096),
        (
            dict(rope_type="llama3", original_max_position_embeddings=512, low_freq_factor=1.0, high_freq_factor=4.0),
            1024,
        ),
    ],
)
def test_stretched_rope_lengthens_the_context_once(rope, length, folder):
    edit(folder / "config.json", rope_parameters=dict(rope, factor=4.0, rope_theta=1e4))
    assert load_and_compare_info(folder).max_length == length


def test_auto_heeds_what_the_gpu_can_do(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert pick_dtype("auto", torch.device("cuda")) == torch.float32
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert pick_device("auto").type == "cpu"
    assert "check the driver" in capsys.readouterr().err
