"""The drafters of speculators and DeepSpec. Their own code is the oracle where it is on the path.

For that, pip install speculators, or add a checkout of deepseek-ai/DeepSpec to PYTHONPATH.
"""

import json

import pytest
import torch
import torch.nn.functional as F
from pretend import pretend_gpu
from safetensors.torch import save_file
from scripts import run
from test_model import by_the_paper, proposing, row
from tiny import LLAMA, VOCAB, greedy, random_drafter, random_ids, save_target, text
from transformers import AutoConfig

from checkpoint.config import FULL, SLIDING
from checkpoint.files import read_config
from common.messages import Refusal
from ddtree import METHODS, generate, next_tree
from evaluation.replay import Recording, served_rounds
from model import Drafter
from target import Target

TAPS = [0, 2]
MASK = 3
ROWS = 5
LAYERS = dict(LLAMA, num_hidden_layers=2, head_dim=8, layer_types=[FULL, FULL])
KEPT = torch.arange(1, VOCAB, 3)  # the tokens of a head of its own
ANCHOR = 19


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), "qwen3"), "cpu")


def shaken(model):
    """With no trained weight left at a value that would hide a fault."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def chain_at(drafter, anchor=ANCHOR):
    tapped, _, ids = row(drafter)
    return next_tree(proposing(drafter, ids, tapped, anchor, "chain", 0), int(ids[0, anchor]), 99).tokens


# ---------------------------------------------------------------------------------------------------------------------
# Against their own code


@pytest.mark.parametrize(
    "kind, layers, keys",
    [
        ("dflash", dict(model_type="llama"), {}),
        ("dflash", dict(layer_types=[SLIDING, FULL]), dict(draft_vocab_size=len(KEPT))),
        ("dflash", dict(layer_types=[SLIDING, FULL]), dict(sliding_window_non_causal=True)),
        ("dflash", dict(layer_types=[SLIDING, FULL]), dict(sample_from_anchor=True)),
        ("dflash2", dict(layer_types=[SLIDING] * 2), dict(selector_rank=4)),
        ("dspark", {}, dict(markov_rank=4, draft_vocab_size=len(KEPT))),
    ],
)
def test_we_draft_as_speculators_does(target, kind, layers, keys, tmp_path, capsys):
    speculators = pytest.importorskip("speculators")
    layers = dict(LAYERS, model_type="qwen3", use_sliding_window=True, sliding_window=64) | layers
    kept = KEPT if "draft_vocab_size" in keys else torch.arange(VOCAB)
    maps = dict(t2d=torch.isin(torch.arange(VOCAB), kept), d2t=kept - torch.arange(len(kept)))
    settings = dict(
        verifier_name_or_path=target.name, draft_vocab_size=VOCAB, block_size=ROWS, mask_token_id=MASK,
        target_layer_ids=[tap + 1 for tap in TAPS], draft_attn_impl="eager",
    )  # fmt: skip
    their_class = speculators.SpeculatorModel.registry[kind]
    theirs = shaken(their_class.from_training_args(AutoConfig.for_model(**layers), **maps, **settings | keys))
    theirs.save_pretrained(tmp_path)
    ours = Drafter.from_pretrained(tmp_path, target)
    assert ours.config.target == target.name and "ignores" not in capsys.readouterr().err

    tapped, last, ids = row(ours)
    states = target.model(ids, output_hidden_states=True).hidden_states
    context = torch.cat([states[i] for i in theirs.target_layer_ids], -1)
    only_anchor = (torch.arange(ids.shape[1]) == ANCHOR)[None]
    hidden, logits, *_ = theirs._backbone_forward(context, ids, only_anchor, last, torch.zeros_like(ids), max_anchors=1)
    logits = logits[0, 0 if theirs.config.sample_from_anchor else 1 :]
    drafted = ours.block_logits(tapped, ids, [ANCHOR])[0]
    torch.testing.assert_close(drafted[:, kept], logits, atol=1e-4, rtol=1e-4)
    assert drafted.isfinite().sum() == logits.numel()
    if kind == "dspark":
        chain = torch.tensor(chain_at(ours))
        previous = torch.cat([ids[:, ANCHOR], chain[:-1]])
        bias = theirs.markov_head.block_bias(prev_token_ids=previous[None], hidden_states=hidden)[0]
        assert torch.equal(kept[(logits + bias).argmax(-1)], chain)


@pytest.mark.parametrize("markov_rank", [0, 4])
def test_we_draft_as_deepspec_does(target, markov_rank, tmp_path):
    deepspec = pytest.importorskip("deepspec.modeling.dspark.qwen3")
    theirs = shaken(deepspec.Qwen3DSparkModel(AutoConfig.for_model(**deepspec_config(markov_rank=markov_rank))))
    theirs.initialize_embeddings_and_head(embed_tokens=target.embedding, lm_head=target.head)
    theirs.save_pretrained(tmp_path)
    ours = Drafter.from_pretrained(tmp_path, target)

    tapped, _, ids = row(ours)
    states = target.model(ids, output_hidden_states=True).hidden_states
    hidden = theirs._forward_backbone(
        target_hidden_states=torch.cat([states[tap + 1] for tap in TAPS], -1)[:, :ANCHOR],
        noise_embedding=theirs.embed_tokens(F.pad(ids[:, ANCHOR, None], (0, ROWS - 1), value=MASK)),
        position_ids=torch.arange(ANCHOR + ROWS)[None],
    )
    logits = theirs.compute_logits(hidden)
    torch.testing.assert_close(ours.block_logits(tapped, ids, [ANCHOR]), logits, atol=1e-4, rtol=1e-4)
    chain, _ = theirs.sample_draft_tokens(logits, first_prev_token_ids=ids[:, ANCHOR])
    assert chain_at(ours) == chain[0].tolist()


# ---------------------------------------------------------------------------------------------------------------------
# With neither package


def deepspec_config(**keys):
    return dict(
        LAYERS, model_type="qwen3", architectures=["Qwen3DSparkModel"], num_target_layers=4, target_layer_ids=TAPS,
        mask_token_id=MASK, block_size=ROWS, num_anchors=8, markov_rank=4, markov_head_type="vanilla",
        enable_confidence_head=True, confidence_head_with_markov=False,
    ) | keys  # fmt: skip


def speculators_config(layers=(), **keys):
    return dict(
        speculators_model_type="dspark", transformer_layer_config=LAYERS | dict(layers), block_size=ROWS,
        aux_hidden_state_layer_ids=[tap + 1 for tap in TAPS], mask_token_id=MASK, draft_vocab_size=len(KEPT),
        markov_rank=4,
    ) | keys  # fmt: skip


def write(folder, config, weights=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=["DeepSpec", "speculators"])
def dspark(request, target, tmp_path_factory):
    """The folder, a drafter of ours with the same layers, the tokens of its head, and its Markov bias [V, tokens]."""
    shape = dict(layer_types=[FULL, FULL], target_layer_ids=TAPS, mask_token_id=MASK, rope_theta=1e4)
    plain = random_drafter(target, block_size=ROWS, **shape)
    kept = KEPT if request.param == "speculators" else torch.arange(VOCAB)
    before, after = torch.randn(VOCAB, 4), torch.randn(len(kept), 4)
    weights = plain.state_dict() | {
        "embed_tokens.weight": target.embedding.weight,
        "lm_head.weight": target.head.weight[kept],
        "markov_head.markov_w1.weight": before,
        "markov_head.markov_w2.weight": after,
        "confidence_head.proj.weight": torch.zeros(1, 32),
    }
    config = deepspec_config()
    if request.param == "speculators":
        config = speculators_config()
        weights |= dict(d2t=kept - torch.arange(len(kept)), t2d=torch.isin(torch.arange(VOCAB), kept))
    return write(tmp_path_factory.mktemp("dspark"), config, weights), plain, kept, before @ after.T


def test_the_anchors_row_guesses_too_and_the_markov_head_leads_the_chain(target, dspark):
    folder, plain, kept, bias = dspark
    drafter = Drafter.from_pretrained(folder, target)
    tapped, _, ids = row(drafter)
    anchors = [4, 5, ANCHOR]
    blocks = drafter.block_logits(tapped, ids, anchors)[:, :, kept]
    assert blocks.shape[1] == ROWS
    for anchor, logits in zip(anchors, blocks, strict=True):
        expected = by_the_paper(plain, tapped[0, :anchor], int(ids[0, anchor]))[:, kept]
        torch.testing.assert_close(logits[1:], expected, atol=1e-4, rtol=1e-4)

    chain = [int(ids[0, ANCHOR])]
    for logits in blocks[-1]:
        chain.append(int(kept[(logits + bias[chain[-1]]).argmax()]))
    assert chain_at(drafter) == chain[1:]
    tree = next_tree(proposing(drafter, ids, tapped, ANCHOR, "conditioned", 3), chain[0], max_depth=1)
    assert tree.tokens == kept[(blocks[-1, 0] + bias[chain[0]]).topk(3).indices].tolist()


def test_every_method_writes_the_targets_text_on_the_fast_paths_and_replays(target, dspark, capsys):
    drafter = Drafter.from_pretrained(dspark[0], target)
    prompt = random_ids(12)
    answer = greedy(target, prompt, 12)
    recording = Recording(drafter, prompt, answer, 12)
    for method in METHODS:
        rounds = list(generate(target, drafter, prompt, 12, tree_budget=64, method=method))
        assert text(rounds) == answer
        assert recording.rounds(drafter, method, 64) == [len(tokens) for tokens in rounds]
    assert served_rounds(drafter, [recording]) == [recording.rounds(drafter, "chain", 0)]
    assert text(generate(target, drafter, prompt, 12, tree_budget=8, block_size=2)) == answer
    with pretend_gpu():
        on_gpu = Target.from_pretrained(target.name, dtype="float32")
        assert text(generate(on_gpu, Drafter.from_pretrained(dspark[0], on_gpu), prompt, 12, tree_budget=8)) == answer
    notices = capsys.readouterr().err
    assert "Drafting with PyTorch" not in notices and "without CUDA graphs" not in notices


def test_training_and_saving_are_refused_by_name(target, dspark, tmp_path):
    drafter = Drafter.from_pretrained(dspark[0], target)
    layout = f"layout of {drafter.config.layout}"
    with pytest.raises(Refusal, match=f"fine-tune .* {layout}"):
        drafter.config.retargeted(target)
    with pytest.raises(Refusal, match=f"train .* {layout}"):
        drafter(*row(drafter), torch.ones(1, 30))
    with pytest.raises(Refusal, match=f"save .* {layout}"):
        drafter.save_pretrained(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    "config, key",
    [
        (deepspec_config(markov_head_type="rnn"), "markov_head_type"),
        (deepspec_config(architectures=["Gemma4DSparkModel"], markov_rank=0), "architectures"),
        (deepspec_config(target_layer_ids=[-1, 2]), "target_layer_ids"),
        (deepspec_config(layer_types=[SLIDING, FULL]), "layer_types"),
        (speculators_config(markov_head_type="gated"), "markov_head_type"),
        (speculators_config(speculators_model_type="eagle3", markov_rank=0), "speculators_model_type"),
        (speculators_config(speculators_model_type="dflash2", markov_rank=0), "draft_vocab_size"),
        (speculators_config(aux_hidden_state_layer_ids=[0, 2]), "aux_hidden_state_layer_ids"),
        (speculators_config(aux_hidden_state_layer_ids=[2, 4]), "aux_hidden_state_layer_ids"),
        (speculators_config(target_hidden_size=64), "target_hidden_size"),
        (speculators_config(mask_token_id=None), "mask_token_id"),
        (speculators_config(dict(hidden_act="gelu_pytorch_tanh")), "hidden_act"),
        (speculators_config(dict(rope_parameters=dict(partial_rotary_factor=0.5))), "partial_rotary_factor"),
        (speculators_config(dict(hidden_size=64)), "another target"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(target, config, key, tmp_path):
    with pytest.raises(Refusal, match=key):
        read_config(write(tmp_path, config)).check_fits(target)


@pytest.mark.parametrize("offsets", [None, torch.zeros(3), torch.full_like(KEPT, VOCAB)])
def test_a_head_whose_tokens_are_unknown_is_refused(target, offsets, tmp_path):
    weights = {"norm.weight": torch.ones(32)} | ({} if offsets is None else {"d2t": offsets})
    with pytest.raises(Refusal, match="d2t"):
        Drafter.from_pretrained(write(tmp_path, speculators_config(), weights), target)


def test_an_unknown_key_gets_a_notice(tmp_path, capsys):
    read_config(write(tmp_path, speculators_config(new_idea=3)))
    assert "new_idea" in capsys.readouterr().err


def test_bench_takes_one_and_the_other_scripts_refuse_it(target, dspark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = dspark[0]
    run("bench.py", drafter=folder, target=target.name, prompts=1, max_new_tokens=4, tree_budget=4, device="cpu")
    timed = {each["method"] for each in json.loads((tmp_path / "out" / "bench.json").read_text())["speed"]}
    assert timed == {*METHODS, "generate", "generate, prompt lookup"}  # z-lab's code would misread it

    for script, settings, action in [
        ("train.py", dict(init_from=folder, target=target.name, out_dir="tuned"), "fine-tune"),
        ("tools/publish.py", dict(out_dir=folder, folder="upload"), "publish"),
        ("tools/export_mnn.py", dict(drafter=folder, target=target.name, folder="phone"), "export"),
    ]:
        with pytest.raises(SystemExit, match=f"cannot {action} a drafter in the layout"):
            run(script, **settings)
