"""The export, in MNN's real runtime."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from tiny import CHATML, SPECIAL, VOCAB, greedy, save_target
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import configurator
from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.drafter import new_drafter
from ddtree import generate
from model import Drafter
from target import Target
from tools import export_mnn
from tools.export_mnn import pack_tokenizer

MNN = pytest.importorskip("MNN")
pytest.importorskip("onnx")

PROMPT, LENGTH = list(range(40, 60)), 40  # the prompt alone is longer than the window
STRETCHED = dict(
    rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=64,
)  # fmt: skip
TARGETS = {"llama": dict(rope_parameters=STRETCHED), "qwen3": dict(use_sliding_window=False)}
DRAFTERS = {
    "llama": dict(layer_types=[SLIDING, FULL], selector_rank=4, conv_kernel_size=3),
    "qwen3": dict(layer_types=[FULL, SLIDING], is_causal=False, input_embedding_scale=2.0),
}
HEAD_BITS = {"llama": None, "qwen3": 32}


def export(drafter, folder, **settings):
    with patch.dict(vars(export_mnn), drafter=str(drafter), folder=str(folder), **settings):
        export_mnn.main(configurator.configure([vars(export_mnn)], []))
    return folder


def run(folder, drafting, limit=LENGTH):
    return export_mnn.load_engine(folder, drafting, thread_num=1).generate(PROMPT, limit)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def build(root, family):
    """A target, a drafter that has half learnt its answer, and their export."""
    target = Target.from_pretrained(save_target(root / "target", family, **TARGETS[family]), "cpu")
    target.model.bfloat16().save_pretrained(root / "target")  # as published; MNN keeps embeddings in bf16
    target = Target.from_pretrained(root / "target", "cpu")
    own = dict(block_size=5, sliding_window=4, rope_theta=300.0, num_attention_heads=6, num_key_value_heads=2)
    drafter = new_drafter(DrafterConfig.for_target(target, **own, **DRAFTERS[family]), target)
    ids = torch.tensor([PROMPT + greedy(target, PROMPT, LENGTH)])
    assert ids.shape[1] == len(PROMPT) + LENGTH
    states = target.hidden_states(ids, drafter.config.target_layer_ids)
    optimiser = torch.optim.Adam(drafter.parameters(), 5e-3)
    for _ in range(14):
        optimiser.zero_grad()
        drafter(*states, ids, torch.arange(ids.shape[1])[None] >= len(PROMPT))[0].backward()
        optimiser.step()
    drafter.save_pretrained(root / "drafter", torch.bfloat16)
    export(root / "drafter", root / "mnn", head_bits=HEAD_BITS[family])
    return root, Drafter.from_pretrained(root / "drafter", target)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return build(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture
def foreign(llama, tmp_path):
    """A folder with the settings that MNN's own exporter leaves."""
    folder = shutil.copytree(llama[0] / "mnn", tmp_path / "foreign")
    settings = json.loads((folder / "config.json").read_text())
    del settings["nanodflash_target"], settings["dflash_lmhead"]
    (folder / "config.json").write_text(json.dumps(settings | {"system_prompt": "你好", "thread_num": 3}))
    return folder


def call(path, output, **inputs):
    module = MNN.nn.load_module_from_file(str(path), list(inputs), [output])
    kinds = {torch.float32: MNN.expr.float, torch.int32: MNN.expr.int}
    values = [MNN.expr.const(x.numpy(), list(x.shape), MNN.expr.NCHW, kinds[x.dtype]) for x in inputs.values()]
    [result] = module.forward(values)
    return torch.tensor(MNN.expr.convert(result, MNN.expr.NCHW).read_as_tuple()).reshape(result.shape)


def draft(folder, drafter, anchor):
    """A block's logits from MNN's modules, and from ours."""
    config, ids = drafter.config, torch.arange(30, 31 + anchor)[None]
    tapped, _ = drafter.target.hidden_states(ids, config.target_layer_ids)
    block = torch.tensor([[ids[0, anchor]] + [config.mask_token_id] * (config.block_size - 1)])
    positions = torch.arange(anchor + config.block_size, dtype=torch.int32)[None]
    separate = json.loads((folder / "config.json").read_text())["dflash_lmhead"]
    result = call(
        folder / "dflash.mnn",
        "hidden_states" if separate else "logits",
        noise_embedding=drafter.target.embedding(block),
        context_hidden=call(folder / "dflash_fc.mnn", "context_hidden", target_hidden=tapped[:, :anchor]),
        attention_mask=torch.zeros(1, 1, config.block_size, positions.shape[1]),
        q_position_ids=positions[:, anchor:],
        k_position_ids=positions,
    )
    logits = call(folder / separate, "logits", hidden_states=result) if separate else result
    return logits[:, 1:], drafter.block_logits(tapped, ids, [anchor]).detach()


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("anchor", [1, 3, 4, 150])
def test_the_modules_give_our_logits(request, family, anchor):
    root, drafter = request.getfixturevalue(family)
    torch.testing.assert_close(*draft(root / "mnn", drafter, anchor), atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", TARGETS)
def test_the_target_gives_transformers_logits_far_into_a_text(request, family):
    root, drafter = request.getfixturevalue(family)
    ids = torch.arange(1000) * 7 % VOCAB
    engine = export_mnn.load_engine(root / "mnn", drafting=False, thread_num=1)  # must outlive its results
    logits = engine.forward(ids.tolist()).read_as_tuple()
    expected = drafter.target.model(ids[None]).logits[0, -1]
    torch.testing.assert_close(torch.tensor(logits), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", TARGETS)
def test_same_text_and_same_rounds(request, family):
    root, drafter = request.getfixturevalue(family)
    expected = greedy(drafter.target, PROMPT, LENGTH)
    assert run(root / "mnn", drafting=False) == expected
    assert run(root / "mnn", drafting=True)[:LENGTH] == expected

    with patch.object(drafter, "candidate_selector", None, create=True):
        rounds = [len(tokens) for tokens in generate(drafter.target, drafter, PROMPT, LENGTH, 0.0, 4, method="chain")]
    assert max(rounds) >= 4 and len(set(rounds[1:-1])) > 1  # some drafts are taken, and some are cut
    written = 1
    for length in rounds[1:-1]:  # MNN finishes its round, so asking for one more token shows the next round
        assert len(run(root / "mnn", drafting=True, limit=written)) == written + length
        written += length


def test_quantised_weights_load_and_keep_the_text(llama, tmp_path):
    root, _ = llama
    shutil.copytree(root / "mnn", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="already holds a drafter"):
        export(root / "drafter", tmp_path)
    export(root / "drafter", tmp_path, overwrite=True, bits=8, head_bits=16, target_bits=4)
    before, after = contents(root / "mnn"), contents(tmp_path)
    assert after["dflash_fc.mnn.weight"] == before["dflash_fc.mnn.weight"]
    assert all(len(after[name]) < 0.6 * len(before[name]) for name in ("llm.mnn.weight", "dflash.mnn.weight"))
    plain = run(tmp_path, drafting=False)
    assert len(set(plain)) > 5 and run(tmp_path, drafting=True)[: len(plain)] == plain


def test_a_folder_from_mnns_exporter_gains_a_drafter_and_loses_nothing(llama, foreign, capsys):
    root, drafter = llama
    before = contents(foreign)
    after = contents(export(root / "drafter", foreign, overwrite=True, shortlist=100))
    assert json.loads(before.pop("config.json")).items() <= json.loads(after["config.json"]).items()
    assert all(after[name] == before[name] for name in before if not name.startswith("dflash"))
    assert run(foreign, drafting=True)[:LENGTH] == greedy(drafter.target, PROMPT, LENGTH)
    theirs, ours = draft(foreign, drafter, anchor=9)
    torch.testing.assert_close(theirs, ours[..., :100], atol=2e-3, rtol=0)
    said = capsys.readouterr().err
    assert "selector is left out" in said and "first 100 token ids" in said


@pytest.mark.parametrize("splitter", ["digits", "regex"])
def test_the_tokenizer_is_transformers(llama, foreign, splitter):
    text = "It's 12345 naïve cafés,  你好!\n\n\tWE'LL see <think> 3.14 🙂 "
    words = r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    first = pre_tokenizers.Digits(True) if splitter == "digits" else pre_tokenizers.Split(Regex(words), "isolated")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter == "digits")]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=SPECIAL, show_progress=False)
    backend.train_from_iterator([text, "user assistant"], trainer)
    backend.add_tokens(["<think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|spare|>", chat_template="{{ bos_token }}" + CHATML
    )
    (foreign / "tokenizer.mtok").write_bytes(pack_tokenizer(tokenizer, stop_ids=[2]))
    engine = export_mnn.load_engine(foreign, drafting=False, thread_num=1, system_prompt="")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    assert engine.tokenizer_encode(engine.apply_chat_template(text)) == chat["input_ids"]
    pieces = [engine.tokenizer_decode(token) for token in tokenizer.encode(" naïve<think><|im_end|>")]
    assert "".join(pieces) == " naïve<think>"


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("config.json", '{"dflash_target_layer_ids": [0, 2]}', r"layers \[0, 2\], but the drafter reads \[0, 1, 2\]"),
        ("config.json", "{}", r"layers \[\].*--dflash_path"),
        ("config.json", '{"llm_model": "gone.mnn"}', "no MNN model"),
        ("config.json", "[1, 2", "damaged"),
        ("llm_config.json", '{"hidden_size": 64, "layer_nums": 4}', "another width"),
    ],
)
def test_a_folder_that_does_not_fit_is_left_alone(llama, foreign, file, text, complaint):
    (foreign / file).write_text(text)
    before = contents(foreign)
    with pytest.raises(ValueError, match=complaint):
        export(llama[0] / "drafter", foreign)
    assert contents(foreign) == before


@pytest.mark.parametrize(
    ("family", "complaint"),
    [("gpt2", "only Llama and Qwen3.*llmexport"), ("qwen3", "sliding windows.*llmexport"), ("qwen3_5", "recurrent")],
)
def test_other_targets_are_refused(llama, tmp_path, family, complaint):
    with pytest.raises(ValueError, match=complaint):
        export(llama[0] / "drafter", tmp_path / "mnn", target=str(save_target(tmp_path / "target", family)))
    assert not (tmp_path / "mnn").exists()


def test_bad_settings_and_a_failed_conversion(llama, tmp_path):
    drafter = llama[0] / "drafter"
    with pytest.raises(ValueError, match="32, 16, 8 or 4"):
        export(drafter, tmp_path, head_bits=0)
    with pytest.raises(ValueError, match="shortlist is negative"):
        export(drafter, tmp_path, shortlist=-1)
    with pytest.raises(ValueError, match="no MNN model"):
        export(drafter, drafter)
    with pytest.raises(ValueError, match="threads must be 1 or more"):
        export(drafter, tmp_path, timed=True, threads=0)
    with patch.object(export_mnn, "MNN_VERSION", "0.1"), pytest.raises(ValueError, match="pip install MNN==0.1"):
        export(drafter, tmp_path)
    with patch("torch.onnx.export"), pytest.raises(ValueError, match="converter failed on llm.mnn"):
        export(drafter, tmp_path)
    assert not contents(tmp_path)
    (tmp_path / "llm_config.json").write_text("mine")
    with pytest.raises(ValueError, match="no MNN export"):
        export(drafter, tmp_path, overwrite=True)


def test_the_export_has_no_path_of_the_users(llama):
    assert not any(str(llama[0]).encode() in content for content in contents(llama[0] / "mnn").values())


def test_the_export_is_timed_on_request(llama, tmp_path):
    settings = [f"--drafter={llama[0] / 'drafter'}", f"--folder={tmp_path}", "--max_new_tokens=12", "--threads=1"]
    command = [sys.executable, "-m", "tools.export_mnn", "--timed", *settings]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    config, _, _, *rows = output.stdout.strip().splitlines()
    assert config == str(tmp_path / "config.json")
    assert [row.split("|")[-2].strip() for row in rows] == ["yes"] * len(export_mnn.EXAMPLES)


def test_the_export_takes_its_settings_as_flags():
    flags = [
        "--drafter=a",
        "--target=b",
        "--folder=c",
        "--bits=8",
        "--head_bits=4",
        "--target_bits=16",
        "--shortlist=0",
    ]
    settings = configurator.configure([vars(export_mnn)], flags)
    assert (settings.folder, settings.bits, settings.head_bits, settings.shortlist) == ("c", 8, 4, 0)
