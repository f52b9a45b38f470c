"""A round as CUDA graphs, on the pretend GPU: the text, what is left outside the graphs, and what can go wrong."""

import gc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from pretend import GPU, Graph, pretend_gpu
from scripts import ROOT, downloaded, run
from tiny import HYBRID, greedy, overfit, random_drafter, random_ids, save_target, text

from data.render import encode_prompt
from ddtree import METHODS, generate
from fast import attention
from fast.graphs import Graphs
from fast.rehearsal import rehearse
from model import Drafter
from target import Target
from target.batch import Batch
from target.decoder import Decoder
from target.sampling import Sampler

PROMPT = random_ids(12)
NOTICE = "without CUDA graphs"


def endless(folder, device="auto", **options):
    target = Target.from_pretrained(folder, device, "float32", **options)
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    return target


def learn(folder, family):
    """A target, and in drafter/ one that knows its answer well enough to take long and winding paths."""
    target = endless(save_target(folder, family), "cpu")
    answer = greedy(target, PROMPT, 24)
    drafter = overfit(random_drafter(target, selector_rank=4, shortlist=200), PROMPT, answer, steps=25)
    drafter.save_pretrained(folder / "drafter")
    return folder, answer


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return learn(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return learn(tmp_path_factory.mktemp("qwen"), "qwen3")


@contextmanager
def on_gpu(folder, **options):
    with pretend_gpu() as gpu:
        target = endless(folder, **options)
        yield gpu, target, Drafter.from_pretrained(folder / "drafter", target)


def decoded(target, drafter, prompt=PROMPT, length=24, budget=16, **options):
    return text(generate(target, drafter, prompt, length, tree_budget=budget, **options))


def recordings(graphs):
    return [graph.recording for by_key in graphs.recorded.values() for graph in by_key.values()]


@pytest.mark.parametrize("family", ["qwen", "hybrid"])
def test_every_method_and_budget_writes_the_targets_text_through_graphs(request, family, capsys):
    folder, answer = request.getfixturevalue(family)
    with on_gpu(folder) as (gpu, target, drafter):
        for method, budget in [*((method, 16) for method in METHODS), ("all", 3), ("all", 40), ("all", "auto")]:
            before = gpu.replays
            rounds = list(generate(target, drafter, PROMPT, 24, tree_budget=budget, method=method))
            assert text(rounds) == answer and gpu.replays - before >= 3 * (len(rounds) - 1)
            assert method in ("plain", "lookup") or budget == "auto" or len(rounds) < 16
    assert NOTICE not in capsys.readouterr().err and set(gpu.cudnn_allowed) == {False}


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "gpt_oss", "qwen3_moe"])
def test_other_families_write_their_text_with_graphs(family, tmp_path, capsys):
    answer = greedy(endless(save_target(tmp_path, family), "cpu"), PROMPT, 10)
    with pretend_gpu():
        target = endless(tmp_path)
        assert decoded(target, random_drafter(target), length=10) == answer
    assert NOTICE not in capsys.readouterr().err and target.graphs.on


@pytest.mark.parametrize("method, temperature", [("all", 0.0), ("ddtree", 0.0), ("all", 0.8)])
def test_a_round_has_two_waits_and_twenty_eager_kernels_at_most(hybrid, method, temperature):
    with on_gpu(hybrid[0]) as (gpu, target, drafter):
        options = dict(temperature=temperature, tree_budget=12, seed=1, top_k=20, top_p=0.9)
        expected = text(generate(target, drafter, PROMPT, 24, method=method, **options))  # draws the noise too
        rounds = generate(target, drafter, PROMPT, 24, method=method, **options)
        tokens = next(rounds) + next(rounds)
        gpu.waits.clear()
        with gpu.eager_ops() as ops:
            tokens += next(rounds)
        assert gpu.waits.total() == 2, gpu.waits  # for the draft, and for the target's picks
        # Both models stack their noise, and copy it in.
        assert ops.counts.total() <= (24 if temperature else 20), ops.counts
        assert tokens + text(rounds) == expected
        assert expected == text(generate(endless(hybrid[0], graphs=False), None, PROMPT, 24, **options))


def test_a_graph_costs_two_passes_of_python_and_is_recorded_once(qwen):
    with on_gpu(qwen[0]) as (gpu, target, drafter):
        with patch.object(Target, "softcap", autospec=True, side_effect=Target.softcap) as cap:
            assert decoded(target, None) == qwen[1]
        assert cap.call_count == 1 + 2  # the prompt's pass, then the warm-up and the recording
        decoded(target, drafter)
        recorded = gpu.recordings
        other = random_ids(40, seed=1)
        assert decoded(target, drafter, other, 8) == greedy(endless(qwen[0], "cpu"), other, 8)
        assert gpu.recordings == recorded


def test_a_cache_that_moves_in_mid_answer_frees_the_graphs_that_read_it(tmp_path):
    folder, prompt = save_target(tmp_path, max_position_embeddings=2048, num_hidden_layers=2), random_ids(985)
    answer = greedy(endless(folder, "cpu"), prompt, 45)
    with pretend_gpu():
        target = endless(folder)
        rounds = generate(target, random_drafter(target), prompt, 45, tree_budget=8)
        tokens = next(rounds) + next(rounds)
        [first_pass] = (weakref.ref(graph.recording) for graph in target.graphs.recorded["tree pass"].values())
        assert tokens + text(rounds) == answer and target.decoder.capacity == 2048 and target.graphs.on
    gc.collect()
    assert first_pass() is None


def test_edits_and_other_drafters_are_followed_and_old_graphs_freed(qwen):
    folder, answer = qwen
    with on_gpu(folder) as (_, target, drafter):
        passes = len(list(generate(target, drafter, PROMPT, 24, method="chain")))
        drafter.norm.weight.data = -drafter.norm.weight.data  # other memory, which the old graph would not read
        rounds = list(generate(target, drafter, PROMPT, 24, method="chain"))
        assert text(rounds) == answer and len(rounds) > passes + 5
        assert decoded(target, random_drafter(target, target_layer_ids=[0, 2], block_size=3), length=8) == answer[:8]

        old = [weakref.ref(each) for each in recordings(target.graphs)]
        target.body.layers[0].mlp.up_proj.weight.data *= -2
        edited = decoded(target, drafter, length=8)
        assert edited == greedy(target, PROMPT, 8) != answer[:8]
        gc.collect()
        assert old and not any(each() for each in old)


def test_a_nan_that_an_earlier_text_left_in_the_cache_is_not_read(qwen):
    with on_gpu(qwen[0]) as (_, target, drafter):
        target.prefill(random_ids(200))
        with torch.inference_mode():
            target.decoder.attention[0].entries[:, :, 150] = torch.nan
        assert decoded(target, drafter, length=6) == qwen[1][:6]


def test_one_setting_turns_graphs_off_in_silence(qwen, capsys):
    with on_gpu(qwen[0], graphs=False) as (gpu, target, drafter):
        assert decoded(target, drafter) == qwen[1]
        batch = Batch(target, 2, 40)
        batch.add(0, PROMPT, 1)
        assert batch.step() == [(0, qwen[1][:1])]
    assert gpu.recordings == 0 and NOTICE not in capsys.readouterr().err


def test_compiled_layers_run_inside_the_graphs(qwen, monkeypatch):
    while_recording = []
    with on_gpu(qwen[0], compile=True) as (gpu, target, drafter):

        def stand_in(forward, **_):
            return lambda *args, **kwargs: while_recording.append(gpu.recording) or forward(*args, **kwargs)

        monkeypatch.setattr(torch, "compile", stand_in)
        assert decoded(target, drafter) == qwen[1] and target.graphs.on
    assert while_recording.count(False) == 2 * while_recording.count(True) > 0


# ---------------------------------------------------------------------------------------------------------------------
# The traps. Each is planted, and must cost one line on stderr and no wrong token.


def wrap(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def commit_keeps_its_indices(monkeypatch, target):
    """Right in eager code, where each pass has a new tree. A graph would read the warm-up's for ever."""
    wrap(
        monkeypatch,
        Decoder,
        "commit",
        lambda commit, self, path: commit(self, vars(self.tree).setdefault("path", path)),
    )


def commit_runs_twice(monkeypatch, target):
    def replay(original, graph):
        original(graph)
        if any("baddbmm_" in str(kernel[0]) for kernel in graph.kernels):
            original(graph)

    wrap(monkeypatch, Graph, "replay", replay)


def layer_keeps_its_last_pass(monkeypatch, target):
    monkeypatch.setattr(type(target.decoder.recurrent[0]), "take_terms", lambda self: self.terms)


def in_a_layer(action):
    def plant(monkeypatch, target):
        mlp = type(target.body.layers[0].mlp)
        wrap(monkeypatch, mlp, "forward", lambda forward, self, x: (action(x), forward(self, x))[1])

    return plant


def noise_is_drawn_inside(monkeypatch, target):
    def choose(original, self, logits, noise=None):
        picks = original(self, logits, noise)
        picks[-1:] += torch.randint(10**6, (1,), device=GPU) * (len(picks) > 1)  # at a padding node
        return picks

    wrap(monkeypatch, Sampler, "apply_rule", choose)


def recording_fails(monkeypatch, target):
    wrap(monkeypatch, Graph, "__torch_dispatch__", lambda *_: 1 / 0)


def replay_does_nothing(monkeypatch, target):
    monkeypatch.setattr(Graph, "replay", lambda graph: None)


def hook(monkeypatch, target):
    target.body.layers[1].register_forward_hook(lambda *_: None)


TRAPS = {
    "the warm-up leaves indices": (commit_keeps_its_indices, "sets TreePass.path"),
    "a commit runs twice": (commit_runs_twice, "differs"),
    "a replay runs no Python": (layer_keeps_its_last_pass, "sets TreeDeltaNet.terms"),
    "a layer waits": (in_a_layer(lambda x: x.sum().item()), "waits"),
    "a layer prints": (in_a_layer(lambda x: print(x.shape)), "prints"),
    "noise is drawn inside": (noise_is_drawn_inside, "differs"),
    "recording fails": (recording_fails, "ZeroDivisionError"),
    "a replay does nothing": (replay_does_nothing, "differs"),
    "a hook": (hook, "hook"),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_is_caught(hybrid, trap, monkeypatch, capsys):
    plant, reason = TRAPS[trap]
    with on_gpu(hybrid[0]) as (_, target, drafter):
        plant(monkeypatch, target)
        assert decoded(target, drafter, budget=12) == hybrid[1]
    [line] = (line for line in capsys.readouterr().err.splitlines() if NOTICE in line)
    assert reason in line and not target.graphs.on and not recordings(target.graphs)


def test_a_hook_on_the_drafter_sees_every_draft_and_leaves_the_target_its_graphs(qwen, capsys):
    calls = []
    with on_gpu(qwen[0]) as (_, target, drafter):
        decoded(target, drafter)
        drafter.layers[0].register_forward_hook(lambda *_: calls.append(1))
        rounds = list(generate(target, drafter, PROMPT, 24, tree_budget=16))
    assert text(rounds) == qwen[1] and len(calls) >= len(rounds) - 2
    assert target.graphs.on and "the drafter has a hook" in capsys.readouterr().err


def test_a_batch_whose_replay_differs_writes_on_eagerly(hybrid, monkeypatch, capsys):
    wrap(monkeypatch, Graph, "replay", lambda replay, graph: (replay(graph), replay(graph)))
    with on_gpu(hybrid[0]) as (_, target, _):
        batch = Batch(target, 2, 40)
        batch.add(0, PROMPT, 12)
        assert sum((batch.step() for _ in range(12)), []) == [(0, hybrid[1][:12])]
    assert capsys.readouterr().err.count("differs") == 1


def test_a_graph_that_is_not_told_of_a_move_reads_the_old_memory():
    with pretend_gpu():
        graphs, x = Graphs(GPU), torch.ones(2, device=GPU)
        cache = [x * 10]

        def read(told):
            return graphs.run(str(told), lambda x: (x + cache[0],), x, depends_on=told and cache[0].data_ptr())[0][0]

        assert (read(told=True), read(told=False)) == (11, 11)
        cache[0] = x * 20
        assert (read(told=True), read(told=False)) == (21, 11)


@pytest.mark.parametrize("pooled", [False, True])
def test_only_in_a_shared_pool_does_a_replay_spoil_another_graphs_outputs(pooled):
    with pretend_gpu():
        graphs, x = Graphs(GPU, pooled=pooled), torch.ones(2, device=GPU)
        graphs.run("first", lambda x: (x + 1,), x)
        [kept] = graphs.run("second", lambda x: (x + 2,), x)
        graphs.run("first", lambda x: (x + 1,), x)
        assert (kept.tolist() == [3, 3]) != pooled


def test_sample_py_runs_the_real_model_through_graphs(capsys):
    name, question = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), "Why is the sky blue?"
    with pretend_gpu() as gpu:
        settings = dict(prompt=question, dtype="float32", tree_budget=16, max_new_tokens=12)
        run("sample.py", drafter=ROOT / "pretrained" / "smollm2-135m", **settings)
    output = capsys.readouterr()
    target = Target.from_pretrained(name, "cpu")
    answer = greedy(target, encode_prompt(target.tokenizer, [{"role": "user", "content": question}]), 12)
    assert output.out == target.tokenizer.decode(answer) + "\n"
    assert gpu.replays > 12 and NOTICE not in output.err


# ---------------------------------------------------------------------------------------------------------------------
# Long texts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("additive", [False, True])
def test_split_attention_equals_sdpa_though_whole_parts_are_masked(dtype, additive):
    rng = torch.Generator().manual_seed(0)
    query = 3 * torch.randn(2, 3, 5, 32, generator=rng).to(dtype)
    key, value = torch.randn(2, 2, 3, 4096, 32, generator=rng).to(dtype)[:, :, :, :2048]
    mask = torch.rand(2, 1, 5, 2048, generator=rng) < 0.5
    mask[..., :600] = mask[..., 1100:] = False
    mask[:, :, 0] = torch.arange(2048) == 2047  # as a padding node sees only itself
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double(), mask, scale=0.3)
    given = torch.where(mask, 0.0, -torch.inf).to(dtype) if additive else mask
    with patch.object(attention, "sdpa", None):
        ours = attention.split_attention(query, key, value, given, scale=0.3)
    torch.testing.assert_close(ours, expected.to(dtype), atol=1e-5 if dtype == torch.float32 else 2e-2, rtol=0)


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(32, 8, 128), (24, 4, 256)], ids=["8B", "27B"])
@pytest.mark.parametrize("nodes", [1, 17, 65, 129, 257])
def test_any_tree_fills_a_gpu_at_8192_tokens(heads, key_heads, size, nodes):
    query = torch.empty(1, key_heads, heads // key_heads * nodes, size, device="meta", dtype=torch.bfloat16)
    key = query.new_empty(1, key_heads, 8192, size)
    blocks = []

    def product(first, second, **options):  # at least a block for each tile of 256 x 256 results
        blocks.append(len(first) * -(-first.shape[1] // 256) * -(-second.shape[2] // 256))
        return first.new_empty(*first.shape[:2], second.shape[2], dtype=options["out_dtype"])

    def whole(query, *_, **__):
        blocks.append(key_heads * -(-query.shape[2] // (64 if size == 128 else 32)))

    with patch.object(torch, "bmm", product), patch.object(attention, "sdpa", whole):
        attention.split_attention(query, key, key, query.new_empty(1, 1, query.shape[2], 8192))
    assert min(blocks) >= 100


@pytest.fixture
def unchecked():
    attention.checked_attention.cache_clear()
    yield
    attention.checked_attention.cache_clear()


@pytest.mark.parametrize("fault", [None, "differs"])
def test_both_models_split_their_keys_or_say_why_not(fault, tmp_path, unchecked, monkeypatch, capsys):
    folder, prompt = save_target(tmp_path, max_position_embeddings=2048, num_hidden_layers=2), random_ids(1100)
    answer, rows = greedy(endless(folder, "cpu"), prompt, 6), set()

    def product(original, first, second):
        rows.add(first.shape[1])
        return original(first, second) * (1.1 if fault else 1)

    wrap(monkeypatch, attention, "_product_in_fp32", product)
    with pretend_gpu():
        target = endless(folder)
        assert decoded(target, random_drafter(target), prompt, 6) == answer
    notices = capsys.readouterr().err
    assert notices.count("does not split its keys") == bool(fault) and "slower: the drafter" not in notices
    assert ({2 * 17, 2 * 5} <= rows) == (not fault)  # two heads share a key head, in a tree and in a block


@pytest.mark.parametrize(("family", "budget"), [("llama", 20), ("llama", "auto"), ("qwen3_5", 4)])
def test_after_a_rehearsal_an_answer_records_nothing_and_reuses_the_last_turn(family, budget, tmp_path):
    sizes = dict(max_position_embeddings=2048)
    folder = save_target(tmp_path, family, **(dict(text_config=HYBRID | sizes) if family == "qwen3_5" else sizes))
    first, options = random_ids(980), dict(method="all", tree_budget=budget, temperature=0.7, seed=1)
    with pretend_gpu() as gpu, patch("extensions.budget.SIZES", (0, 16, 32)):
        target = endless(folder)
        drafter = random_drafter(target, selector_rank=4, shortlist=64)
        prompt = first + text(generate(target, drafter, first, 3, **options)) + random_ids(20, seed=1)
        rehearse(target, drafter, prompt, 30, **options)
        recorded, replays = gpu.recordings, gpu.replays
        rehearse(target, drafter, prompt, 30, **options)
        assert gpu.replays == replays
        with patch.object(target.decoder, "run_chain", wraps=target.decoder.run_chain) as run_chain:
            answer = text(generate(target, drafter, prompt, 30, **options))
        assert gpu.recordings == recorded and len(run_chain.call_args.args[0]) == 21
        assert answer == text(generate(endless(folder, graphs=False), None, prompt, 30, 0.7, seed=1))
