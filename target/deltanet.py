"""A whole tree through a Gated DeltaNet layer in one pass (TreeWY, arXiv 2608.20961).

The layer is a recurrence, S <- exp(g) S + k u^T with u = beta (v - exp(g) S^T k), and it ignores attention masks.
Unrolled, a node's state is the state before the tree plus one term k u^T per ancestor. So one triangular solve
gives every u, no node needs a state of its own, and committing a path adds up that path's terms.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.devices import matmul
from target.attention import Rows, TreePass


class Terms(NamedTuple):
    """What a pass leaves for its commit."""

    inputs: Tensor  # [B, taps - 1 + N, channels]: the convolution's, the recent ones first
    windows: Tensor | None  # [N, taps]: which of those inputs each node convolves; a lone token takes all
    keys: Tensor  # [B, heads, N, key size]
    updates: Tensor  # [B, heads, N, value size]: u
    log_decay: Tensor  # [B, heads, N, 1]: g, summed from the root down


class TreeDeltaNet(nn.Module):
    """Stands in for transformers' layer, and uses its weights."""

    state: Tensor  # [rows, heads, key size, value size], fp32
    recent: Tensor  # [rows, taps - 1, channels]: the convolution's last inputs

    def __init__(self, layer: Any, rows: int) -> None:
        super().__init__()
        self.layer = layer
        kernel = layer.conv1d.weight
        shape = (rows, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
        self.register_buffer("state", kernel.new_zeros(shape, dtype=torch.float32))
        self.register_buffer("recent", kernel.new_zeros(rows, layer.conv_kernel_size - 1, layer.conv_dim))
        self.backlog: Backlog | None = None  # a Batch sets one
        self.terms: Terms | None = None  # until the decoder takes them, at the end of the pass

    def forward(self, hidden_states: Tensor, tree: TreePass, **_: Any) -> Tensor:
        layer = self.layer
        is_one_token = hidden_states.shape[1] == 1

        # The short convolution, along each node's own path.
        inputs = torch.cat([self.recent[tree.rows], layer.in_proj_qkv(hidden_states)], dim=1)
        windows = None if is_one_token else _windows(tree, layer.conv_kernel_size)
        seen = inputs[:, None] if windows is None else inputs[:, windows]  # [B, N, taps, channels]
        kernel = layer.conv1d.weight[:, 0].T.float()
        mixed = F.silu((seen * kernel).sum(2).to(inputs.dtype)).float()

        # The recurrence's inputs, each [B, heads, N, size or 1].
        query, key = self._unit_heads(mixed[..., : 2 * layer.key_dim])
        value = mixed[..., 2 * layer.key_dim :].unflatten(-1, (layer.num_v_heads, -1)).transpose(1, 2)
        beta = layer.in_proj_b(hidden_states).float().sigmoid().mT[..., None]
        g = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
        summed = g if is_one_token else tree.ancestors.float() @ g
        log_decay = summed.mT[..., None]

        # What the state from before the tree gives each node. It has decayed on the way there.
        probes = torch.cat([query, key], dim=2)  # together, so that the state is read once
        recalled = self.backlog.recall(probes, tree.rows) if self.backlog else probes @ self.state[tree.rows]
        by_query, by_key = (log_decay.exp()[:, :, None] * recalled.unflatten(2, (2, -1))).unbind(2)

        # What its ancestors' terms add.
        updates = beta * (value - by_key)
        scores = query @ key.mT
        if not is_one_token:
            decay = (log_decay - log_decay.mT).masked_fill(~tree.ancestors, -torch.inf).exp()  # [B, heads, N, N]
            coupling = beta * decay * (key @ key.mT)
            updates = torch.linalg.solve_triangular(coupling, updates, upper=False, unitriangular=True)
            scores = scores * decay
        output = by_query + matmul(scores, updates)
        self.terms = Terms(inputs, windows, key, updates, log_decay)

        output = output.transpose(1, 2).reshape(-1, layer.head_v_dim).to(inputs.dtype)
        gate = layer.in_proj_z(hidden_states).reshape(output.shape)
        return layer.out_proj(layer.norm(output, gate).reshape(*hidden_states.shape[:2], -1))

    def take_terms(self) -> Terms | None:
        terms = self.terms
        self.terms = None
        return terms

    def step_to(self, nodes: Tensor, tree: TreePass, terms: Terms, state: Tensor) -> Tensor:
        """Take `state` from before the pass to one node [B] in each row, in place. Returns the recent inputs there."""
        each_row = torch.arange(len(nodes), device=nodes.device)
        at_node = terms.log_decay[each_row, :, nodes][:, :, None]  # [B, heads, 1, 1]
        on_path = tree.ancestors[nodes][:, None, :, None]
        decay = (at_node - terms.log_decay).where(on_path, -torch.inf).exp()
        _advance(state, at_node.exp(), terms.keys * decay, terms.updates)
        if terms.windows is None:
            return terms.inputs[:, 1:]
        return terms.inputs[each_row[:, None], terms.windows[nodes, 1:]]

    def commit(self, nodes: Tensor, tree: TreePass, terms: Terms) -> None:
        """Keep the path to one node [B] in each row."""
        state = self.state[tree.rows]
        self.recent[tree.rows] = self.step_to(nodes, tree, terms, state)
        if isinstance(tree.rows, Tensor):  # such an index made a copy
            self.state[tree.rows] = state

    def commit_to_backlog(self, tree: TreePass, terms: Terms) -> None:
        """Keep a pass of one token a row, and leave the state itself as it is."""
        assert self.backlog
        self.recent[tree.rows] = terms.inputs[:, 1:]
        self.backlog.add(tree, terms.log_decay.exp(), terms.keys, terms.updates)

    def _unit_heads(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N, 2 * key heads * size] -> queries of length size^-1/2 and keys of length 1, for each value head."""
        size = self.layer.head_k_dim
        group = self.layer.num_v_heads // self.layer.num_k_heads
        x = F.rms_norm(x.unflatten(-1, (-1, size)), [size], eps=1e-6 / size)  # of length size^1/2
        query, key = x.transpose(1, 2).repeat_interleave(group, dim=1).chunk(2, dim=1)
        return query / size, key * size**-0.5


class Backlog:
    """The last few tokens' terms, kept beside the state: the true state is `fade * state + keys^T updates`.

    The states of a large batch are gigabytes. A token reads them once, where changing them would take four passes more.
    """

    LENGTH = 8  # tokens that a row may add before it must settle

    def __init__(self, state: Tensor) -> None:
        rows, heads, key_size, value_size = state.shape
        self.state = state
        self.fade = state.new_ones(rows, heads, 1, 1)
        self.keys = state.new_zeros(rows, heads, self.LENGTH, key_size)
        self.updates = state.new_zeros(rows, heads, self.LENGTH, value_size)

    def recall(self, probes: Tensor, rows: Rows) -> Tensor:
        """The product of probes [B, heads, n, key size] and the true state."""
        recent = probes @ self.keys[rows].mT @ self.updates[rows]
        return recent.addcmul_(self.fade[rows], probes @ self.state[rows])

    def add(self, tree: TreePass, fade: Tensor, key: Tensor, update: Tensor) -> None:
        place = (tree.positions % self.LENGTH)[:, None, :, None]
        self.fade[tree.rows].mul_(fade)
        self.keys[tree.rows].scatter_(2, place.expand_as(key), key)
        self.updates[tree.rows].mul_(fade).scatter_(2, place.expand_as(update), update)

    def settle(self, rows: slice) -> None:
        """Add the terms to the state, which empties the backlog."""
        _advance(self.state[rows], self.fade[rows], self.keys[rows], self.updates[rows])
        self.fade[rows].fill_(1)
        self.updates[rows].zero_()


def _advance(state: Tensor, fade: Tensor, keys: Tensor, updates: Tensor) -> None:
    """S <- fade S + K^T U, in place."""
    state.mul_(fade).flatten(0, 1).baddbmm_(keys.flatten(0, 1).mT, updates.flatten(0, 1))


def _windows(tree: TreePass, taps: int) -> Tensor:
    """[N, taps]: each node's last inputs along its own path, as indices into the recent inputs and then the nodes."""
    back = torch.arange(1 - taps, 1, device=tree.ancestors.device)
    depths = tree.ancestors.sum(1) - 1
    on_path = F.pad(tree.ancestors, (taps - 1, 0), value=True)  # the recent inputs precede every node
    at_depth = torch.cat([back[:-1], depths]) == (depths[:, None] + back)[..., None]
    return (on_path[:, None] & at_depth).int().argmax(-1)
