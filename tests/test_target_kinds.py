"""Other families, adapters, edits and quantised weights: each gives the text of `generate`, or is refused."""

import json
import shutil

import pytest
import torch
import transformers
from tiny import CHATML, OTHERS, greedy, random_drafter, random_ids, save_target, text
from torch._subclasses import FakeTensorMode

from common.devices import pick_device, pick_dtype
from common.messages import Refusal
from ddtree import generate
from target import Target, fast, x86
from target.batch import Batch
from target.info import read_info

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
    teacher = target.cap(torch.nn.functional.linear(last, target.head.weight, target.head.bias))
    torch.testing.assert_close(teacher, target.model(ids).logits, atol=tolerance, rtol=tolerance)
    target.head(last).sum().backward()
    assert last.grad.any()
    return answer


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_come_in_by_the_check(family, tmp_path):
    assert_decodes_writes_and_teaches(Target.from_pretrained(save_target(tmp_path, family), "cpu"))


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


def test_a_fast_path_that_is_slightly_wrong_is_left(base, monkeypatch, capsys):
    target = Target.from_pretrained(base, "cpu")
    if not x86.can_pack(target.head.weight):
        pytest.skip("needs an x86 CPU")
    packed = fast.packed
    monkeypatch.setattr(fast, "packed", lambda weight, *rest, **more: packed(weight * 1.001, *rest, **more))
    logits = target.model(torch.tensor([PROMPT])).logits[0, -1:]
    torch.testing.assert_close(target.prefill(PROMPT)[0], logits, atol=1e-4, rtol=0)
    assert "its own, which is slower" in capsys.readouterr().err


def test_a_model_without_values_can_be_a_target(base):
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
            assert Target(model).head is model.lm_head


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
    assert target.head is model.lm_head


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["nf4", "nf4 with the head", "int8", "compressed-tensors"])
def test_a_quantised_checkpoint_is_a_target(scheme, tmp_path, capsys, monkeypatch):
    sizes = dict(hidden_size=128, intermediate_size=128, head_dim=32, vocab_size=288)  # NF4's bf16 kernel takes 32s
    base = save_target(tmp_path / "base", **sizes, initializer_range=0.1)
    if scheme == "compressed-tensors":
        library = pytest.importorskip("compressed_tensors")
        model, recipe = load(base), dict(config_groups={"W8A16": ["Linear"]}, ignore=["lm_head"])
        library.quantization.apply_quantization_config(model, library.QuantizationConfig(**recipe))
        for layer in model.modules():
            if hasattr(layer, "weight_scale"):
                layer.weight_scale.data = layer.weight.data.abs().amax(1, keepdim=True) / 127
        compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
        compressor.compress_model(model)
        model.save_pretrained(tmp_path)
        compressor.update_config(tmp_path)
    else:
        pytest.importorskip("bitsandbytes")
        settings = dict(load_in_8bit=True) if scheme == "int8" else dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        config = transformers.BitsAndBytesConfig(**settings, llm_int8_skip_modules=[] if "head" in scheme else None)
        load(base, quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    monkeypatch.setattr("target.decoder.speed_up", lambda *_: pytest.fail("a quantised model was packed"))
    target = Target.from_pretrained(tmp_path, "cpu")
    assert ("the text may differ" in capsys.readouterr().err) == (scheme == "int8")
    rounds_logits = "head" in scheme and x86.cpu_has("avx512_bf16")  # there bitsandbytes multiplies in bf16
    assert_decodes_writes_and_teaches(target, 2e-2 if rounds_logits else 1e-4)
    assert target.identity == Target.from_pretrained(tmp_path, "cpu").identity
    with pytest.raises(Refusal, match="quantised"):
        Target(target.model, compile=True)


def card_of(folder):
    info, target = read_info(folder), Target.from_pretrained(folder, "cpu")
    facts = [(each.stop_ids, each.max_length, each.tokenizer.chat_template) for each in (info, target)]
    assert facts[0] == facts[1]
    return target


def test_every_end_of_a_turn_stops(folder):
    edit(folder / "generation_config.json", eos_token_id=9)
    edit(folder / "config.json", eos_token_id=[0, 77])  # the second is an ordinary token
    (folder / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", " <|spare|>"))
    assert card_of(folder).stop_ids == [9, 0, 2, 3]


def test_settings_that_an_old_checkpoint_keeps_in_its_config_hold(folder, capsys):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=77, repetition_penalty=1.5, num_beams=4)
    target = card_of(folder)
    assert (target.stop_ids, target.model.generation_config.repetition_penalty) == ([77, 2], 1.5)
    assert "asks for beam_search" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_kept_for_the_processor_is_found(file, folder):
    (folder / "chat_template.jinja").unlink()
    edit(folder / file, chat_template=CHATML)
    assert card_of(folder).tokenizer.chat_template == CHATML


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
    assert card_of(folder).max_length == length


def test_auto_heeds_what_the_card_can_do(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert pick_dtype("auto", torch.device("cuda")) == torch.float32
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert pick_device("auto").type == "cpu"
    assert "check the driver" in capsys.readouterr().err
