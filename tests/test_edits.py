"""What a fork edits is what runs, and the layout stays as the README tells it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import greedy, overfit, random_drafter, random_ids, save_target, text

import model
from ddtree import generate, make_method
from target import Target

PROMPT = random_ids(11)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    target = Target.from_pretrained(save_target(tmp_path_factory.mktemp("target")), "cpu")
    target.stop_ids, target.model.generation_config.eos_token_id = [], None
    answer = greedy(target, PROMPT, 21)
    return overfit(random_drafter(target), PROMPT, answer, steps=80), answer


def passes(drafter, answer):
    rounds = list(generate(drafter.target, drafter, PROMPT, 21, method="chain"))
    assert text(rounds) == answer
    return len(rounds)


def test_a_layer_may_read_its_weights_and_keep_a_state(learnt, monkeypatch):
    def forward(self, x):
        self.last = F.silu(self.gate_proj(x)) * F.linear(x, self.up_proj.weight)
        return self.last @ self.down_proj.weight.T

    monkeypatch.setattr(model.MLP, "forward", forward)
    assert passes(*learnt) == 5 and learnt[0].layers[0].mlp.last.shape[1] == 5
    assert not any("forward" in vars(module) for module in learnt[0].modules())


def fused_step(drafter):
    drafter.fc.weight.grad = torch.randn_like(drafter.fc.weight)
    for layer in drafter.layers:
        layer.mlp.down_proj.weight.grad = torch.randn_like(layer.mlp.down_proj.weight)
    torch.optim.AdamW(drafter.parameters(), 30.0, fused=True).step()


class Silent(torch.nn.Linear):
    def forward(self, x):
        return -50 * super().forward(x)


EDITS = {
    "a fused step": fused_step,
    "through data": lambda drafter: drafter.layers[1].mlp.down_proj.weight.data.mul_(-50),
    "a subclass": lambda drafter: setattr(drafter.layers[1].mlp.down_proj, "__class__", Silent),
    "a hook": lambda drafter: drafter.layers[1].mlp.down_proj.register_forward_hook(lambda *call: -50 * call[2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_decoding_follows_an_edit_made_between_two_texts(learnt, edit):
    trained, answer = learnt
    drafter = copy.deepcopy(trained, {id(trained.target): trained.target})
    assert passes(drafter, answer) == 5
    EDITS[edit](drafter)
    assert passes(drafter, answer) == passes(drafter.train(), answer) > 10  # in training mode, model.py drafts


def test_the_kernels_copies_last_for_as_long_as_the_weights(learnt):
    drafter = learnt[0]

    def transformer():
        method = make_method(drafter.target, drafter, "chain", 0)
        return method.drafter.path.transformer

    before = transformer()
    passes(*learnt)
    assert before and transformer() is before
