import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tiny import VOCAB, overfit, random_drafter, random_ids, save_target

from checkpoint.config import FULL, SLIDING, DrafterConfig
from checkpoint.drafter import new_drafter
from ddtree import make_method, next_tree
from model import (
    Drafter,
    Recipe,
    block_mask,
    cap_entropy,
    cross_entropy,
    draw_anchors,
    kl_divergence,
)
from target import Target

KINDS = {"dflash": {}, "causal": dict(is_causal=True), "dflash2": dict(selector_rank=4, selector_top_k=4)}
UBTREE = KINDS["dflash2"] | dict(codebook_mlp=6)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target.from_pretrained(save_target(tmp_path_factory.mktemp("target"), "qwen3"), "cpu")


def row(drafter, length=30, lengths=None):
    ids = torch.tensor([random_ids(length)])
    return *drafter.target.hidden_states(ids, drafter.config.target_layer_ids, lengths), ids


def by_the_paper(drafter, context, anchor_token):
    """One block's logits, a query at a time, from the checkpoint's tensors and nothing of model.py."""
    w, config, anchor = drafter.state_dict(), drafter.config, len(context)
    size, group = config.head_dim, config.num_attention_heads // config.num_key_value_heads

    def norm(x, name):
        return w[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()

    def turned(x, position):  # channels i and i + size / 2 are one complex number
        angles = position * config.rope_theta ** (-2 * torch.arange(size // 2) / size)
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    context = norm(context @ w["fc.weight"].T, "hidden_norm")
    x = drafter.target.embedding.weight[[anchor_token] + [config.mask_token_id] * (config.block_size - 1)]
    for n, kind in enumerate(config.layer_types):
        at = f"layers.{n}"
        inputs = torch.cat([context, norm(x, f"{at}.input_layernorm")])
        q, k, v = ((inputs @ w[f"{at}.self_attn.{name}_proj.weight"].T).unflatten(1, (-1, size)) for name in "qkv")
        mixed = []
        for i in range(anchor, len(inputs)):
            seen = [j for j in range(len(inputs)) if kind == FULL or i - config.sliding_window < j <= i]
            keys = torch.stack([turned(norm(k[j], f"{at}.self_attn.k_norm"), j) for j in seen])
            query = turned(norm(q[i], f"{at}.self_attn.q_norm"), i)
            scores = (keys.repeat_interleave(group, 1) * query).sum(-1, keepdim=True) / size**0.5
            mixed.append((scores.softmax(0) * v[seen].repeat_interleave(group, 1)).sum(0).flatten())
        x = x + torch.stack(mixed) @ w[f"{at}.self_attn.o_proj.weight"].T
        gate, up = (
            norm(x, f"{at}.post_attention_layernorm") @ w[f"{at}.mlp.{m}_proj.weight"].T for m in ("gate", "up")
        )
        x = x + (gate * gate.sigmoid() * up) @ w[f"{at}.mlp.down_proj.weight"].T
    return norm(x[1:], "norm") @ drafter.target.head.weight.T


def test_logits_and_dpace_equal_those_of_the_papers_formulas(target):
    drafter, anchors = random_drafter(target), [1, 9, 10, 27]
    tapped, last, ids = row(drafter)
    expected = torch.stack([by_the_paper(drafter, tapped[0, :anchor], int(ids[0, anchor])) for anchor in anchors])
    torch.testing.assert_close(drafter.block_logits(tapped, ids, anchors), expected, atol=1e-4, rtol=1e-4)

    labels, terms = target.model(ids).logits[0].argmax(-1), []
    for anchor, block in zip(anchors, expected.softmax(-1), strict=True):
        q = [float(block[k, labels[anchor + k]]) for k in range(min(4, 29 - anchor))]
        reach = [math.prod(0.5 + 0.5 * each for each in q[: m + 1]) for m in range(len(q))]
        terms += [(sum(reach[j:]), -math.log(q[j])) for j in range(len(q))]
    weights, ce = torch.tensor(terms).T
    loss, metrics = drafter(tapped, last, ids, torch.ones_like(ids), anchors=anchors, recipe=Recipe(dpace=True))
    torch.testing.assert_close((loss, metrics["weight"]), (weights @ ce / weights.sum(), weights.sum()))


def proposing(drafter, ids, tapped, anchor, method, budget):
    proposer = make_method(drafter.target, drafter, method, budget)
    proposer.start(ids[0, : anchor + 1].tolist(), tapped[0, :anchor])
    return proposer


def zlab_class(kind):
    dflash = pytest.importorskip("dflash.model")
    return dflash.DFlash2DraftModel if kind == "dflash2" else dflash.DFlashDraftModel


def assert_agrees(ours, theirs, anchor=19):
    target, config = ours.target, ours.config
    tapped, _, ids = row(ours)
    states = target.model(ids, output_hidden_states=True).hidden_states
    context = torch.cat([states[i + 1] for i in config.target_layer_ids], -1)[:, :anchor]
    block = torch.tensor([[ids[0, anchor]] + [config.mask_token_id] * (config.block_size - 1)])
    embedded = F.embedding(block, target.embedding.weight) * config.input_embedding_scale
    positions = torch.arange(anchor + config.block_size)[None]
    hidden = theirs(position_ids=positions, noise_embedding=embedded, target_hidden=context)[:, 1:]
    logits = ours.block_logits(tapped, ids, torch.tensor([anchor]))
    torch.testing.assert_close(logits, theirs.compute_logits(hidden, target.head), atol=1e-4, rtol=1e-4)
    if config.selector_rank:
        chain = next_tree(proposing(ours, ids, tapped, anchor, "chain", 0), int(ids[0, anchor]), 99)
        assert chain.tokens == theirs.propose(hidden, ids[:, anchor], target.head, 0.0)[0][0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_zlab_loads_ours_and_we_load_theirs(target, kind, tmp_path):
    ours = random_drafter(target, **KINDS[kind])
    ours.save_pretrained(tmp_path / "ours")
    theirs, report = zlab_class(kind).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_agrees(ours, theirs)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs.save_pretrained(tmp_path / "theirs")
    assert_agrees(Drafter.from_pretrained(tmp_path / "theirs", target), theirs)


def test_the_codebooks_mlps_are_saved_as_plain_tables(target, tmp_path):
    ours = random_drafter(target, **UBTREE)
    ours.save_pretrained(tmp_path)
    theirs, report = zlab_class("dflash2").from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_agrees(ours, theirs)
    trained, loaded = ours.candidate_selector, Drafter.from_pretrained(tmp_path, target).candidate_selector
    tokens = torch.arange(VOCAB)
    torch.testing.assert_close(loaded.predecessor_codebook, trained.predecessors(tokens))
    torch.testing.assert_close(loaded.successor_codebook, trained.successors(tokens))
    assert not torch.allclose(loaded.successor_codebook, trained.successor_codebook)
    assert "codebook_mlp" not in (tmp_path / "config.json").read_text()


def test_new_mlps_leave_a_selectors_tables_as_they_were(target):
    selector = new_drafter(DrafterConfig.for_target(target, **UBTREE), target).candidate_selector
    torch.testing.assert_close(selector.tables(), (selector.predecessor_codebook, selector.successor_codebook))


@pytest.mark.parametrize("soft", [False, True])
def test_a_selector_with_mlps_and_a_sharpened_teacher_by_brute_force(target, soft):
    drafter, anchor = random_drafter(target, **UBTREE | dict(selector_top_k=VOCAB // 2)), 9
    selector = drafter.candidate_selector
    tapped, last, ids = row(drafter)
    seen = []
    drafter.norm.register_forward_hook(lambda module, inputs, hidden: seen.append(hidden[0]))
    recipe = Recipe(gamma=math.inf, kl_weight=1.0, teacher_temperature=0.5)
    drafter.soft_selector = soft
    _, metrics = drafter(tapped, last, ids, torch.ones_like(ids), anchors=[anchor], recipe=recipe)

    predecessors, successors = selector.tables()
    kl, ranking = [], []
    for place, hidden in enumerate(seen[0], start=anchor):
        p = (2 * target.model(ids).logits[0, place]).softmax(-1)
        logits = target.head(hidden)
        kl.append(F.kl_div(logits.log_softmax(-1), p, reduction="sum"))
        best = logits.argsort(descending=True)[: VOCAB // 2]
        scores = logits + successors @ (predecessors[ids[0, place]] * selector.hidden_projection(hidden))
        wanted = p if soft else (p == p.max()).float()
        ranking.append(-wanted[best] @ scores[best].log_softmax(-1))
    torch.testing.assert_close(metrics["kl"], torch.stack(kl).mean(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(metrics["selector"], torch.stack(ranking).mean(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5"])  # scales and soft-capping; partial RoPE
def test_zlab_agrees_on_targets_with_quirks(family, tmp_path):
    ours = random_drafter(Target.from_pretrained(save_target(tmp_path / "target", family), "cpu"))
    ours.save_pretrained(tmp_path / "ours")
    assert_agrees(ours, zlab_class("dflash").from_pretrained(tmp_path / "ours"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3])
def test_the_mask_follows_its_rule(causal, window):
    anchors, starts = [0, 4, 5, 9], [0, 0, 5, 5]
    mask = block_mask(
        torch.arange(12), torch.tensor(anchors)[:, None] + torch.arange(4), torch.tensor(starts), causal, window
    )
    slots = [(block, anchor + k) for block, anchor in enumerate(anchors) for k in range(4)]
    for query, (block, i) in enumerate(slots):
        for key, (owner, j) in enumerate([(None, j) for j in range(12)] + slots):
            sees = starts[block] <= j < anchors[block] if owner is None else owner == block and (not causal or j <= i)
            assert mask[query, key] == (sees and (window is None or abs(i - j) < window))
    assert mask.any(1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_training_logits_equal_decoding_logits(target, kind):
    drafter = random_drafter(target, **KINDS[kind])
    tapped, _, ids = row(drafter, 40)
    anchors, proposer = [3, 10, 11, 15, 16, 30], proposing(drafter, ids, tapped, 3, "ddtree", VOCAB)
    for anchor, after, logits in zip(anchors, anchors[1:], drafter.block_logits(tapped, ids, anchors), strict=False):
        decoded = proposer.drafter.logits(proposer.drafter.draft(int(ids[0, anchor])))
        torch.testing.assert_close(decoded.log_softmax(-1), logits.log_softmax(-1), atol=1e-4, rtol=1e-4)
        proposer.accept(ids[0, anchor + 1 : after + 1].tolist(), tapped[0, anchor:after])


def test_a_sliding_layer_reads_its_window_and_no_more(target):
    drafter, lengths = random_drafter(target), []
    for layer in drafter.layers:
        layer.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[2][0].context.shape[2]))
    tapped, _, ids = row(drafter, 40)
    next_tree(proposing(drafter, ids, tapped, 30, "chain", 0), int(ids[0, 30]), 99)
    assert lengths == [7, 30]


def test_a_shortlist_holds_the_common_tokens_and_those_of_the_text(target):
    drafter = random_drafter(target, shortlist=20)
    tapped, _, ids = row(drafter, 12)
    proposer, allowed = proposing(drafter, ids, tapped, 11, "conditioned", 20), sorted({*range(20), *ids[0].tolist()})
    hidden = proposer.drafter.draft(int(ids[0, 11]))
    children = proposer.children(int(ids[0, 11]), hidden, proposer.drafter.logits(hidden))
    log_q, best = drafter.block_logits(tapped, ids, [11])[0, 0, allowed].log_softmax(-1).topk(20)
    tokens, scores = zip(*children(()), strict=True)
    assert list(tokens) == [allowed[i] for i in best] and list(scores) == pytest.approx(log_q.tolist(), abs=1e-4)
    logits = drafter.logits(drafter.draft(int(ids[0, 11])))
    assert logits[0].isfinite().nonzero()[:, 0].tolist() == allowed
    torch.testing.assert_close(logits[0].log_softmax(-1).topk(20).values, log_q)


def test_a_block_sees_nothing_from_its_anchor_on_nor_of_other_documents(target):
    drafter = random_drafter(target, **KINDS["dflash2"])
    tapped, _, ids = row(drafter, 30, [12, 18])
    packed = drafter.block_logits(tapped, ids, [5, 12, 20, 21], torch.tensor([12, 18]))
    blinded = tapped[:, 12:].clone()
    blinded[:, 8:] = 1e3
    torch.testing.assert_close(packed[2], drafter.block_logits(blinded, ids[:, 12:], [8])[0], atol=1e-4, rtol=1e-4)
    assert packed.isfinite().all()  # the second block has no context at all


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_text", "gpt2"])
def test_the_loss_follows_its_formula_with_the_targets_own_logits_as_teacher(family, tmp_path):
    target = Target.from_pretrained(save_target(tmp_path, family), "cpu")
    drafter, lengths, anchors = random_drafter(target), torch.tensor([12, 18]), torch.arange(3, 29)
    tapped, last, ids = row(drafter, 30, lengths)
    loss_mask = (torch.arange(30) % 7 != 0)[None]
    recipe = Recipe(gamma=3.0, kl_weight=0.2, cap_weight=0.3)
    optimizer = torch.optim.Adam(drafter.parameters(), 1e-2)
    for _ in range(15):  # so that some slots are right and CAP has work
        optimizer.zero_grad()
        drafter(tapped, last, ids, loss_mask, lengths)[0].backward()
        optimizer.step()

    teacher = torch.cat([target.model(document).logits[0] for document in ids.split([12, 18], dim=1)])
    logits, terms = drafter.block_logits(tapped, ids, anchors, lengths), []
    for anchor, block in zip(anchors.tolist(), logits, strict=True):
        for k, z in enumerate(block, start=1):
            if anchor + k < (12 if anchor < 12 else 30) and loss_mask[0, anchor + k]:
                p, q, sharp = teacher[anchor + k - 1].softmax(-1), z.softmax(-1), (z / 0.5).log_softmax(-1)
                ce, kl, cap = -q[p.argmax()].log(), (p * (p / q).log()).sum(), -(sharp.exp() * sharp).sum()
                terms.append(torch.stack([torch.tensor(-(k - 1) / 3).exp(), ce, kl, cap, q.argmax() == p.argmax()]))
    w, ce, kl, cap, right = torch.stack(terms).T
    expected = (0.8 * ce + 0.2 * kl) @ w / w.sum() + 0.3 * (cap * right) @ w / (right @ w)
    loss, _ = drafter(tapped, last, ids, loss_mask, lengths, anchors=anchors, recipe=replace(recipe, chunk_anchors=7))
    assert 0 < right.sum() < len(right) and loss.item() == pytest.approx(expected.item(), 1e-4)
    torch.testing.assert_close(gradient(loss, drafter), gradient(expected, drafter), atol=1e-5, rtol=1e-3)


def gradient(loss, drafter):
    return torch.cat([each.flatten().float() for each in torch.autograd.grad(loss, list(drafter.parameters()))])


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("kind", [KINDS["dflash2"], UBTREE])
def test_a_shortlist_that_leaves_nothing_out_trains_as_the_whole_vocabulary_does(target, kind, soft):
    gradients = []
    for shortlist in (0, VOCAB - 1):  # the last token is then the only one to draw at random
        drafter = random_drafter(target, **kind, shortlist=shortlist).train()
        drafter.soft_selector = soft
        tapped, last, ids = row(drafter)
        loss, metrics = drafter(tapped, last, ids, torch.ones_like(ids), recipe=Recipe(chunk_anchors=7))
        assert metrics["selector"] > 0
        gradients.append(gradient(loss, drafter))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def half_trained(target):
    """So that some slots are right, and CAP has work."""
    ids = random_ids(30)
    return overfit(random_drafter(target, **KINDS["dflash2"], shortlist=40), ids[:1], ids[1:], steps=12).train()


@pytest.mark.parametrize("dpace", [False, True])
def test_no_memory_setting_changes_the_gradient_and_the_layers_run_once(half_trained, dpace):
    drafter, gradients, runs = half_trained, [], []
    tapped, last, ids = row(drafter)
    hook = drafter.layers[0].register_forward_hook(lambda *_: runs.append(1))
    for chunk_anchors, recompute in [(99, False), (1, True), (4, False), (11, True)]:
        recipe = Recipe(20, 7.0, dpace, 0.2, 0.5, noise=0.1, chunk_anchors=chunk_anchors, recompute=recompute)
        runs.clear()
        rng = torch.Generator().manual_seed(0)
        loss, metrics = drafter(tapped, last, ids, torch.ones_like(ids), [12, 18], recipe=recipe, generator=rng)
        assert len(runs) == 1 and metrics["cap"] > 0
        gradients.append(gradient(loss, drafter))
        torch.testing.assert_close(gradients[-1], gradients[0], atol=1e-5, rtol=1e-4)
    hook.remove()


def test_the_losses_have_the_same_gradient_in_bf16():
    torch.manual_seed(0)
    teacher, rows = (3 * torch.randn(8, 5000)).bfloat16(), torch.arange(8).view(2, 4)
    logits, gradients = (teacher[rows] + torch.randn(2, 4, 5000)).bfloat16(), []
    for dtype in (torch.float32, torch.bfloat16):
        z = logits.to(dtype).detach().requires_grad_()
        log_q = z.log_softmax(-1)
        parts = cross_entropy(log_q, teacher.argmax(-1)[rows]), kl_divergence(log_q, teacher.to(dtype), rows)
        gradients.append(
            [
                torch.autograd.grad(part.sum(), z, retain_graph=True)[0].float()
                for part in (*parts, cap_entropy(log_q, 0.5))
            ]
        )
    for exact, rounded in zip(*gradients, strict=True):
        assert (exact - rounded).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("kind", ["uniform", "gaussian"])
def test_noise_reaches_the_context_alone_and_only_in_training(target, kind):
    drafter, recipe = random_drafter(target), Recipe(kl_weight=0.5, noise=5.0, noise_kind=kind)
    tapped, last, ids = row(drafter)
    originals = tapped.clone(), last.clone()

    def loss(recipe):
        return drafter(tapped, last, ids, torch.ones_like(ids), recipe=recipe)[0].item()

    clean = loss(replace(recipe, noise=0.0))
    assert loss(recipe) == clean
    drafter.train()
    assert loss(recipe) != clean and torch.equal(tapped, originals[0]) and torch.equal(last, originals[1])
    torch.nn.init.zeros_(drafter.fc.weight)  # now only a noisy teacher could change the loss
    assert loss(recipe) == loss(replace(recipe, noise=0.0))


def test_every_tap_and_parameter_learns_and_the_target_does_not(target):
    drafter = random_drafter(target, **KINDS["dflash2"])
    tapped, last, ids = row(drafter)
    drafter(tapped, last, ids, torch.ones_like(ids))[0].backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in drafter.parameters())
    assert (drafter.fc.weight.grad.abs().sum(0) > 0).all() and drafter.fc.in_features == 3 * 32
    assert not {*drafter.parameters()} & {*target.model.parameters()}
    assert all(parameter.grad is None for parameter in target.model.parameters())


def test_anchors_lie_in_the_loss_mask_and_a_row_with_none_has_no_loss(target):
    mask = torch.tensor([0, 1, 1, 1, 1, 1, 0, 1, 1])
    assert draw_anchors(mask, torch.tensor([4, 5]), 99).tolist() == [1, 2, 4, 7]
    drafter = random_drafter(target)
    tapped, last, ids = row(drafter)
    loss, _ = drafter(tapped, last, ids, torch.zeros_like(ids), recipe=Recipe(kl_weight=0.1, cap_weight=0.1))
    loss.backward()
    assert loss == 0 and all((parameter.grad == 0).all() for parameter in drafter.parameters())


def test_fp16_survives_large_activations_and_far_positions(target):
    drafter = random_drafter(target)
    tapped, far = torch.full((3, 96), 3e4), torch.tensor([0, 30_001, 60_003])
    torch.nn.init.uniform_(drafter.fc.weight, 0, 1)
    expected = drafter.encode_context(tapped, far)[0]
    torch.testing.assert_close(
        drafter.half().encode_context(tapped.half(), far)[0].float(), expected, atol=0.02, rtol=0
    )


def test_sizes_and_mask_token_come_from_the_target(target):
    config = DrafterConfig.for_target(target)
    assert (config.target_layer_ids, config.mask_token_id) == ([0, 1, 2], 3)  # the special token that nothing uses
    for bad in (dict(mask_token_id=2), dict(target_layer_ids=[1, 3]), dict(layer_types=[SLIDING, FULL])):
        with pytest.raises(ValueError, match="mask_token_id|target_layer_ids|sliding_window"):
            DrafterConfig.for_target(target, **bad)


def test_bad_checkpoints_are_named(target, tmp_path):
    random_drafter(target).save_pretrained(tmp_path / "drafter")
    other = Target.from_pretrained(save_target(tmp_path / "other", hidden_size=48), "cpu")
    with pytest.raises(ValueError, match="another target"):
        Drafter.from_pretrained(tmp_path / "drafter", other)
    with pytest.raises(ValueError, match="not a DFlash drafter"):
        Drafter.from_pretrained(tmp_path / "other", target)
    with pytest.raises(FileNotFoundError, match="no drafter"):
        Drafter.from_pretrained(tmp_path / "nothing", target)
    weights = tmp_path / "drafter" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        Drafter.from_pretrained(tmp_path / "drafter", target)
