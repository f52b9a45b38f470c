"""Our logits, losses and trees against values made outside model.py and ddtree.py.

z-lab's dflash package makes the drafter, writes its checkpoint and gives its logits. It has no losses and no tree, so
those come from the papers' formulas, a slot at a time, and from brute force.
"""

import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from tiny import VOCAB, random_ids, save_target
from transformers import AutoModelForCausalLM, Qwen3Config

from ddtree import build_tree
from model import Drafter, cross_entropy, dpace_weights, gamma_weights, mean
from target import Target

zlab = pytest.importorskip("dflash.model")

BLOCK = 6
MASK = 3  # the mask token
TAPS = [0, 2, 3]
TOKENS = random_ids(30)
ANCHORS = [1, 4, 11, 17, 26, 28]  # before the loss mask, past the window, and with slots past the end
FIRST_LEARNT = 3


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A five-layer Qwen3, a drafter with two sliding layers and a full one, and its logits at each anchor."""
    folder = tmp_path_factory.mktemp("parity")
    target = AutoModelForCausalLM.from_pretrained(save_target(folder / "target", "qwen3", num_hidden_layers=5))
    config = Qwen3Config(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2,
        head_dim=8, num_hidden_layers=3, layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        use_sliding_window=True, sliding_window=10, initializer_range=0.2, num_target_layers=5, block_size=BLOCK,
        dflash_config=dict(target_layer_ids=TAPS, mask_token_id=MASK),
    )  # fmt: skip
    torch.manual_seed(1)
    drafter = zlab.DFlashDraftModel(config).eval()
    logits = []
    with torch.no_grad():
        for parameter in drafter.parameters():  # a norm's weights start at 1, where leaving one out does not show
            parameter.add_(0.1 * torch.randn_like(parameter))
        for anchor in ANCHORS:
            states = target(torch.tensor([TOKENS[:anchor]]), output_hidden_states=True).hidden_states
            block = torch.tensor([[TOKENS[anchor]] + [MASK] * (BLOCK - 1)])
            hidden = drafter(
                position_ids=torch.arange(anchor + BLOCK)[None],
                noise_embedding=target.get_input_embeddings()(block),
                target_hidden=zlab.extract_context_feature(states, TAPS),
            )
            logits.append(drafter.compute_logits(hidden[0, 1:], target.lm_head))
    drafter.save_pretrained(folder / "drafter")
    return SimpleNamespace(folder=folder, logits=torch.stack(logits))


@pytest.fixture(scope="module")
def our_logits(outside):
    target = Target.from_pretrained(outside.folder / "target", "cpu")
    drafter = Drafter.from_pretrained(outside.folder / "drafter", target)
    ids = torch.tensor([TOKENS])
    tapped, _ = target.hidden_states(ids, drafter.config.target_layer_ids)
    return drafter.block_logits(tapped, ids, torch.tensor(ANCHORS)).detach()


def test_logits_equal_zlabs(outside, our_logits):
    torch.testing.assert_close(our_logits, outside.logits, atol=1e-4, rtol=1e-4)


def test_losses_equal_the_papers_formulas(outside, our_logits):
    weighted_sum = total_weight = dpace_sum = 0.0
    for anchor, probabilities in zip(ANCHORS, outside.logits.double().softmax(-1), strict=True):
        slots = [k for k in range(1, BLOCK) if anchor + k < len(TOKENS)]
        q = {k: float(probabilities[k - 1, TOKENS[anchor + k]]) for k in slots}
        learnt = [k for k in slots if anchor + k >= FIRST_LEARNT]
        for k in learnt:
            weight = math.exp(-(k - 1) / 10)
            weighted_sum += weight * -math.log(q[k])
            total_weight += weight
            reaching = [math.prod(0.5 + 0.5 * q[i] for i in range(1, m + 1)) for m in learnt if m >= k]
            dpace_sum += sum(reaching) * -math.log(q[k])

    places = torch.tensor(ANCHORS)[:, None] + torch.arange(1, BLOCK)
    valid = (places >= FIRST_LEARNT) & (places < len(TOKENS))
    labels = torch.tensor(TOKENS)[places % len(TOKENS)]
    ce = cross_entropy(our_logits.log_softmax(-1), labels)
    assert float(mean(ce, gamma_weights(valid, 10))) == pytest.approx(weighted_sum / total_weight, rel=1e-4)
    assert float((ce * dpace_weights(valid, ce)).sum()) == pytest.approx(dpace_sum, rel=1e-4)


@pytest.mark.parametrize("budget", [1, 4, 16, 64])
def test_trees_are_the_likeliest_prefixes_in_order(outside, budget):
    logits = 6 * outside.logits[3]  # sharper, so that the tree grows deep
    best = []  # (log probability, prefix)
    level = [(0.0, ())]
    for log_q in logits.double().log_softmax(-1).tolist():
        longer = [(score + log_q[token], (*prefix, token)) for (score, prefix), token in product(level, range(VOCAB))]
        level = sorted(longer, reverse=True)[:budget]  # any other has `budget` likelier prefixes of its own length
        best += level
    prefixes = [prefix for _, prefix in sorted(best, reverse=True)[:budget]]

    tree = build_tree(logits, budget)
    assert tree.tokens == [prefix[-1] for prefix in prefixes]
    assert tree.depths == [len(prefix) for prefix in prefixes]
    assert tree.parents == [[(), *prefixes].index(prefix[:-1]) for prefix in prefixes]
