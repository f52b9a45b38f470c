"""fast/kernel.c against PyTorch and transformers, and what happens where it cannot run. `CC` chooses the compiler."""

import copy
import ctypes
import os
import platform
import random
import re
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers
from scripts import ROOT
from tiny import VOCAB, greedy, random_drafter, random_ids, save_target, text

import model
from checkpoint.config import FULL, SLIDING
from common.messages import Refusal
from ddtree import generate, make_method
from fast import build, kernel
from fast.target import KernelDecoder
from fast.weights import FAMILIES, KernelLinear
from target import Target
from target.batch import Batch

PROMPT = random_ids(20)
ODD = dict(hidden_size=42, intermediate_size=75, num_attention_heads=6, head_dim=22, num_hidden_layers=3)
YARN = dict(rope_type="yarn", factor=4.0, rope_theta=1e4, original_max_position_embeddings=256)
LLAMA3 = dict(YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)


def stored_as(dtype, folder, family="llama", shard="1GB", **changes):
    original = transformers.AutoModelForCausalLM.from_pretrained(save_target(folder / "fp32", family, **changes))
    original.to(getattr(torch, dtype)).save_pretrained(folder / dtype, max_shard_size=shard)
    return folder / dtype


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return stored_as("bfloat16", tmp_path_factory.mktemp("target"))


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """As in a new process, on a machine that has never built the kernel."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    kernel.library.cache_clear()
    yield tmp_path / "cache" / "nanodflash"
    kernel.library.cache_clear()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


# ---------------------------------------------------------------------------------------------------------------------
# The arithmetic


def assert_multiplies(dtype):
    rng = random.Random(0)
    torch.manual_seed(0)
    for tokens in [*range(15), 37]:
        outputs, inputs = rng.choice([1, 3, 16, 70, 131]), rng.choice([1, 7, 16, 64, 93])
        x, weight = torch.randn(tokens, inputs), torch.randn(outputs, inputs).to(dtype)
        bias = torch.randn(outputs) if tokens % 2 else torch.zeros(outputs)
        expected = F.linear(x.double(), weight.double(), bias.double()).float()
        torch.testing.assert_close(kernel.product(x, weight, bias if tokens % 2 else None), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", kernel.FORMATS)
def test_the_product_at_any_size(dtype, threads):
    threads(3)
    assert_multiplies(dtype)


@pytest.mark.parametrize(
    ("odd", "dtype"),
    [(2.0**-100, torch.bfloat16), (1 + 2.0**-10, torch.float16), (1 + 2.0**-12, torch.float32)],
    ids=["fits bf16", "fits fp16", "fits neither"],
)
def test_no_bit_of_a_weight_or_an_input_is_rounded(odd, dtype):
    weight = torch.randint(-100, 100, (3000, 100), generator=torch.Generator().manual_seed(0)) / 64
    weight[-1, -1] = odd
    narrow, x = kernel.narrowest(weight), torch.eye(100) * (1 + 2.0**-15)
    assert narrow.dtype == dtype
    assert torch.equal(kernel.product(x, narrow), weight.T * (1 + 2.0**-15))


def assert_runs_trees(folder, length):
    """Each node against transformers on its own path. The prompt fills several chunks and parts of the keys."""
    target, theirs = Target.from_pretrained(folder, "cpu"), in_transformers(folder)
    assert isinstance(target.decoder, KernelDecoder)
    rng, tokens = random.Random(0), random_ids(length)
    target.prefill(tokens, [1, 0])
    for size in (1, 7, 23):
        nodes, paths = rng.choices(range(VOCAB), k=size), [[0]]
        for node in range(1, size):
            paths.append([*rng.choice(paths[-2:]), node])
        ancestors = torch.tensor([[node in path for node in range(size)] for path in paths])
        logits, tapped = target.verify(nodes, [len(tokens) + len(path) - 1 for path in paths], ancestors)
        for path in (paths[size // 2], paths[-1]):
            output = theirs(torch.tensor([tokens + [nodes[node] for node in path]]), output_hidden_states=True)
            states = torch.cat([output.hidden_states[2], output.hidden_states[1]], dim=-1)
            torch.testing.assert_close(logits[path], output.logits[0, len(tokens) :], atol=2e-4, rtol=1e-4)
            torch.testing.assert_close(tapped[path], states[0, len(tokens) :], atol=2e-4, rtol=1e-4)
        target.commit(paths[-1])
        tokens += [nodes[node] for node in paths[-1]]


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", "bfloat16", dict(attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3)),
        ("llama", "float32", dict(num_key_value_heads=6, head_dim=64)),
        ("mistral", "float16", dict(sliding_window=530, num_key_value_heads=1)),
        ("qwen2", "bfloat16", dict(rope_parameters=YARN)),
        ("qwen3", "float16", dict(attention_bias=True, tie_word_embeddings=True)),
    ],
)
def test_the_whole_pass_at_odd_sizes(family, dtype, changes, tmp_path, threads):
    threads(2)
    assert_runs_trees(stored_as(dtype, tmp_path, family, **ODD | changes, initializer_range=0.1), length=600)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_avx2_agrees_too(unbuilt, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -mno-avx512f")
    for dtype in kernel.FORMATS:
        assert_multiplies(dtype)
    assert_runs_trees(stored_as("bfloat16", tmp_path, "qwen3", **ODD, initializer_range=0.1), length=530)


def test_no_bit_depends_on_the_threads_or_on_whose_they_are(folder, threads):
    target, prompt = Target.from_pretrained(folder, "cpu"), random_ids(600)

    def logits(count):
        threads(count)
        target.prefill(prompt)
        return target.verify([5, 6], [600, 601], torch.ones(2, 2, dtype=torch.bool).tril())[0]

    expected = logits(1)
    assert torch.equal(logits(3), expected)
    borrowed = ctypes.c_void_p.in_dll(kernel.library(), "on_torch_threads")
    address, borrowed.value = borrowed.value, None  # as with a torch that has no OpenMP
    try:
        assert torch.equal(logits(3), expected)
    finally:
        borrowed.value = address


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_it_is_as_near_to_fp32_as_the_models_own_pass(family, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu", "bfloat16")
    ids = torch.tensor([random_ids(60)])
    target.prefill(ids[0, :1])
    ours = target.verify(ids[0, 1:], torch.arange(1, 60), torch.ones(59, 59, dtype=torch.bool).tril())[0]
    theirs, truth = (each(ids).logits[0, 1:] for each in (target.model, copy.deepcopy(target.model).float()))
    assert target.kernel and ours.dtype == torch.bfloat16 and (ours - truth).norm() < 1.5 * (theirs - truth).norm()


@pytest.mark.parametrize("family", ["qwen3_5", "gpt2"])
def test_other_families_get_the_product(family, tmp_path):
    target = Target(Target.from_pretrained(save_target(tmp_path, family), "cpu").model.bfloat16().float())
    linears = [part for part in target.decoder.modules() if getattr(part, "weight", torch.ones(1)).ndim == 2]
    linears = [part for part in linears if not isinstance(part, torch.nn.Embedding)]
    assert {(type(each), each.weight.dtype) for each in linears} == {(KernelLinear, torch.bfloat16)}
    assert text(generate(target, None, PROMPT, 10, method="lookup")) == greedy(target, PROMPT, 10)


@pytest.mark.parametrize(
    "change",
    [
        dict(x=torch.zeros(1, 2, 31)),
        dict(x=torch.zeros(1, 2, 32, dtype=torch.bfloat16)),
        dict(x=torch.zeros(1, 2, 64)[..., ::2]),
        dict(x=torch.zeros(1, 2, 32, device="meta")),
        dict(positions=torch.tensor([[7, 8]])),
        dict(positions=torch.tensor([[-1, 0]])),
        dict(positions=torch.tensor([[0, 1]], dtype=torch.int32)),
        dict(ancestors=torch.ones(1, 1, dtype=torch.bool)),
        dict(cache=torch.zeros(1, 15, 8, 16)),
        dict(rows=torch.tensor([1])),
        dict(rows=torch.tensor([-1])),
        dict(taps=[4]),
    ],
)
def test_no_pointer_is_passed_unchecked(change, folder):
    transformer = Target.from_pretrained(folder, "cpu").kernel.transformer
    sound = dict(x=torch.zeros(1, 2, 32), positions=torch.tensor([[6, 7]]), cache=torch.zeros(1, 16, 8, 16))
    sound |= dict(ancestors=torch.ones(2, 2, dtype=torch.bool), rows=torch.tensor([0]), taps=[3])
    assert transformer.tree_pass(**sound).shape == (1, 2, 32)
    with pytest.raises(ValueError):
        transformer.tree_pass(**sound | change)


def test_nor_to_the_product():
    x, weight = torch.ones(2, 8), torch.ones(4, 8)
    for arguments in [(x[:, :7], weight), (x.half(), weight), (x, weight.double()), (x, weight, torch.ones(3))]:
        with pytest.raises(ValueError):
            kernel.product(*arguments)


# ---------------------------------------------------------------------------------------------------------------------
# Building it, and doing without it


def test_two_processes_may_build_at_once_and_a_third_builds_nothing(unbuilt, monkeypatch, tmp_path):
    command = [sys.executable, "-c", "from fast.build import build; build().tree_pass"]
    assert [each.wait() for each in [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]] == [0, 0]
    [library] = unbuilt.iterdir()
    stamp = library.stat().st_mtime_ns
    build.build()
    assert library.stat().st_mtime_ns == stamp

    monkeypatch.setattr(build, "SOURCE", tmp_path / "kernel.c")
    build.SOURCE.write_text("int answer(void) { return ANSWER; }")
    for answer in (1, 2):  # neither another source nor another compiler finds the old library
        monkeypatch.setenv("CC", f"cc -DANSWER={answer}")
        assert build.build().answer() == answer


@pytest.mark.parametrize(
    ("compiler", "edit", "cause"),
    [
        ("no-such-compiler", None, "no-such-compiler does not run.*Install GCC or clang"),
        ("cc", ("static long min(", "static lung min("), "cannot build kernel.c.*error.*Install"),
        ("cc -w", ("out[row] += dot_from", "out[row] -= dot_from"), "product differs"),
        ("cc -w", ("total / size + norm.eps", "total / size * 1.01f + norm.eps"), "pass differs"),
    ],
    ids=["no compiler", "a failed build", "a wrong product", "a wrong pass"],
)
def test_without_a_sound_kernel_pytorch_decodes_and_one_line_says_why(
    compiler, edit, cause, folder, unbuilt, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(build, "FLAGS", [*build.FLAGS, "-O0"])  # which is quick
    if edit:
        source = build.SOURCE.read_text()
        assert edit[0] in source
        monkeypatch.setattr(build, "SOURCE", tmp_path / "kernel.c")
        build.SOURCE.write_text(source.replace(*edit))
    target = Target.from_pretrained(folder, "cpu")
    assert text(generate(target, random_drafter(target), PROMPT, 12, tree_budget=6)) == greedy(target, PROMPT, 12)
    assert not target.kernel and not any(isinstance(part, KernelLinear) for part in target.decoder.modules())
    [line] = [line for line in capsys.readouterr().err.splitlines() if "PyTorch" in line]
    assert re.search(cause, line)


def test_turned_off_it_is_not_even_built(folder, unbuilt, capsys):
    target = Target.from_pretrained(folder, "cpu", kernel=False)
    assert text(generate(target, random_drafter(target, shortlist=64), PROMPT, 8)) == greedy(target, PROMPT, 8)
    assert not unbuilt.exists() and "PyTorch" not in capsys.readouterr().err


# ---------------------------------------------------------------------------------------------------------------------
# Weights that stay in 16 bits


@pytest.mark.parametrize("large", [0, 1e9], ids=["mapped", "copied"])
@pytest.mark.parametrize(
    ("family", "stored", "shard"),
    [("llama", "bfloat16", "1GB"), ("qwen2", "float16", "20KB"), ("qwen3", "float32", "1GB")],
)
def test_the_model_is_widened_only_when_it_is_asked_for(family, stored, shard, large, tmp_path, monkeypatch):
    monkeypatch.setattr("target.info.LARGE", large)
    folder = stored_as(stored, tmp_path, family, shard)
    config = folder / "config.json"
    config.write_text(config.read_text().replace(f'"{stored}"', '"bfloat16"'))  # the files count, not what this says
    target, whole = Target.from_pretrained(folder, "cpu"), Target(in_transformers(folder), kernel=False)

    assert text(generate(target, None, PROMPT, 12, method="lookup")) == greedy(whole, PROMPT, 12)
    ids = torch.tensor([PROMPT])
    torch.testing.assert_close(target.hidden_states(ids, [1]), whole.hidden_states(ids, [1]), atol=1e-4, rtol=1e-4)
    assert target.identity == whole.identity
    assert target.body.layers[0].mlp.up_proj.weight.dtype == getattr(torch, stored)

    torch.testing.assert_close(target.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert repr(target.model) == repr(whole.model)
    before = target.prefill(PROMPT)[0]
    for each in (target, whole):
        each.model.model.layers[0].mlp.down_proj.weight.data *= 1.001  # which 16 bits would round away
    torch.testing.assert_close(target.hidden_states(ids, [1]), whole.hidden_states(ids, [1]), atol=1e-4, rtol=1e-4)
    expected = whole.model(ids).logits[:, -1]
    assert target.kernel and (target.prefill(PROMPT)[0] - expected).norm() < 0.1 * (before - expected).norm()


@pytest.mark.parametrize("large", [0, 1e9], ids=["mapped", "copied"])
@pytest.mark.parametrize("how", ["overwritten", "truncated", "replaced", "deleted"])
def test_weights_are_never_read_from_a_file_that_has_changed(how, large, tmp_path, monkeypatch):
    monkeypatch.setattr("target.info.LARGE", large)
    file = stored_as("bfloat16", tmp_path) / "model.safetensors"
    os.utime(file, ns=(0, 0))
    target, widened = (Target.from_pretrained(file.parent, "cpu") for _ in range(2))
    expected = greedy(widened, PROMPT, 10)
    rounds = generate(target, None, PROMPT, 10)
    written = next(rounds)

    other_bytes = bytes(file.stat().st_size if how != "truncated" else 0)
    if how in ("replaced", "deleted"):
        file.unlink()
    if how != "deleted":
        file.write_bytes(other_bytes)

    assert text(generate(widened, None, PROMPT, 10)) == expected
    if large or how in ("replaced", "deleted"):
        assert written + text(rounds) == expected == greedy(target, PROMPT, 10)
        return
    for use in (lambda: next(rounds), lambda: target.prefill(PROMPT), lambda: target.model, lambda: target.identity):
        with pytest.raises(Refusal, match="was overwritten"):
            use()


def test_batches_and_decoding_share_one_copy_of_the_weights(tmp_path, monkeypatch):
    target = Target.from_pretrained(save_target(tmp_path, "gpt2"), "cpu")
    monkeypatch.setattr("fast.target.narrowest", lambda *_: pytest.fail("copied again"))
    Batch(target, 3, 16)
    assert text(generate(target, None, [5, 6], 4)) == greedy(target, [5, 6], 4)


def test_a_copy_of_a_target_has_a_kernel_of_its_own(folder):
    drafter = random_drafter(Target.from_pretrained(folder, "cpu"))
    expected = list(generate(drafter.target, drafter, PROMPT, 10, tree_budget=4))
    copied = copy.deepcopy(drafter)
    drafter.target.model.model.norm.weight.data *= -1
    assert list(generate(copied.target, copied, PROMPT, 10, tree_budget=4)) == expected and copied.target.kernel


# ---------------------------------------------------------------------------------------------------------------------
# The draft


def drafts_along(drafter, tokens):
    """The stand-in's logits as the text grows by three tokens a round, and those of training's pass."""
    tapped, _ = drafter.target.hidden_states(torch.tensor([tokens]), drafter.config.target_layer_ids)
    stand_in = make_method(drafter.target, drafter, "ddtree", 4).drafter
    anchors = [*range(9, len(tokens) - 3, 3)]
    drafts = []
    for before, anchor in pairwise([0, *anchors]):
        stand_in.follow(tokens[: anchor + 1], tapped[0, before:anchor])
        drafts.append(stand_in.logits(stand_in.draft(tokens[anchor])))
    with torch.no_grad():
        return torch.stack(drafts), drafter.block_logits(tapped, torch.tensor([tokens]), anchors), stand_in


@pytest.mark.parametrize(("width", "count"), [(1, 1), (15, 15), (37, 1), (1000, 128)])
def test_the_best_columns_are_those_of_topk(width, count):
    logits = 5 * torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    logits[1, width // 3 + 1 :] = -torch.inf
    logits[2] = logits[2].sort().values
    columns, log_q = map(torch.from_numpy, kernel.best_columns(logits, count))
    expected = logits.log_softmax(-1)
    torch.testing.assert_close(log_q, expected.topk(count).values)
    torch.testing.assert_close(log_q, expected.gather(1, columns))
    assert all(len(set(row)) == count for row in columns.tolist())


@pytest.mark.parametrize(
    "shape",
    [
        {},
        dict(selector_rank=4, attention_bias=True, intermediate_size=21),
        dict(selector_rank=4, conv_kernel_size=3, conv_group_size=8, is_causal=False, sliding_window=3),
        dict(layer_types=[FULL, SLIDING, FULL], is_causal=True, head_dim=10, shortlist=64),
    ],
)
def test_every_draft_is_that_of_model_py(shape, folder):
    drafter, tokens = random_drafter(Target.from_pretrained(folder, "cpu"), **shape), random_ids(60)
    ours, expected, stand_in = drafts_along(drafter, tokens)
    assert stand_in.path.is_on
    scored = ours.isfinite()
    torch.testing.assert_close(ours[scored], expected[scored], atol=1e-4, rtol=1e-4)
    known = {*range(drafter.config.shortlist or VOCAB), *tokens[:55]}
    assert set(scored[-1, 0].nonzero()[:, 0].tolist()) == known


def scaled_rotate(x, rope, rotate=model.rotate):
    return 1.01 * rotate(x, rope)


def rope_that_changes_late(self, positions, rope=model.Drafter.rope):
    return rope(self, positions) * (1 + (positions[:, None] > 15))


@pytest.mark.parametrize(
    ("owner", "name", "edit"),
    [
        (model, "rotate", scaled_rotate),
        (model.MLP, "forward", lambda self, x: self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))),
        (model.Drafter, "rope", rope_that_changes_late),
    ],
)
def test_an_edit_to_model_py_is_what_drafts(owner, name, edit, folder, monkeypatch, capsys):
    drafter, tokens = random_drafter(Target.from_pretrained(folder, "cpu")), random_ids(60)
    late = name == "rope"
    unedited = None if late else drafts_along(drafter, tokens)[0]
    monkeypatch.setattr(owner, name, edit)
    if late:
        drafts_along(drafter, tokens)  # it shows once this text has doubled
    ours, expected, _ = drafts_along(drafter, tokens)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert late or not torch.allclose(ours, unedited, atol=1e-3)
    assert capsys.readouterr().err.count("Drafting with PyTorch") == 1
