"""A whole tree through a Gated DeltaNet layer in one pass (TreeWY, arXiv 2608.20961).

The layer is a recurrence, S <- exp(g) S + k u^T with u = beta (v - exp(g) S^T k), and it ignores attention masks.
Unrolled, a node's state is the state before the tree plus one term k u^T per ancestor. So one triangular solve
gives every u, no node needs a state of its own, and committing a path adds up that path's terms.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from target.attention import TreePass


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

    def forward(self, hidden_states: Tensor, tree: TreePass, **_: Any) -> Tensor:
        layer = self.layer
        inputs = torch.cat([self.recent[tree.rows], layer.in_proj_qkv(hidden_states)], dim=1)
        windows = inputs[:, _window_index(tree, layer.conv_kernel_size)]  # [B, N, taps, channels]
        mixed = F.silu((windows.float() * layer.conv1d.weight[:, 0].T).sum(2).to(inputs.dtype)).float()
        query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
        query = self._unit_heads(query) * layer.head_k_dim**-0.5  # [B, heads, N, size]
        key = self._unit_heads(key)
        value = value.unflatten(-1, (layer.num_v_heads, -1)).transpose(1, 2)
        beta = layer.in_proj_b(hidden_states).float().sigmoid().mT[..., None]  # [B, heads, N, 1]
        g = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)

        total = (tree.ancestors.float() @ g).mT[..., None]  # g summed from the root down
        fade = total.exp()  # what is left of the old state at each node
        decay = (total - total.mT).masked_fill(~tree.ancestors, -torch.inf).exp()  # and of each ancestor's term
        state = self.state[tree.rows]
        updates = torch.linalg.solve_triangular(
            beta * decay * (key @ key.mT), beta * (value - fade * (key @ state)), upper=False, unitriangular=True
        )
        output = fade * (query @ state) + (decay * (query @ key.mT)) @ updates
        self.last_pass = (windows, key, updates, fade, decay)

        output = output.transpose(1, 2).reshape(-1, layer.head_v_dim).to(inputs.dtype)
        output = layer.norm(output, layer.in_proj_z(hidden_states).reshape(output.shape))
        return layer.out_proj(output.reshape(*hidden_states.shape[:2], -1))

    def commit(self, tree: TreePass, path: Tensor | None) -> None:
        """Step to the state of the path's last node. With no path, the tree is a chain and all of it is kept."""
        windows, key, updates, fade, decay = self.last_pass
        last = slice(-1, None) if path is None else path[-1:]
        terms = (key * decay[:, :, last].mT).mT @ updates  # decay is 0 off the path
        self.state[tree.rows] = fade[:, :, last] * self.state[tree.rows] + terms
        self.recent[tree.rows] = windows[:, last][:, 0, 1:]

    def _unit_heads(self, x: Tensor) -> Tensor:
        """[B, N, key heads * size] -> [B, value heads, N, size], each of length 1."""
        x = x.unflatten(-1, (self.layer.num_k_heads, -1)).transpose(1, 2)
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(self.layer.num_v_heads // self.layer.num_k_heads, dim=1)


def _window_index(tree: TreePass, taps: int) -> Tensor:
    """[N, taps]: each node's last inputs along its own path, as indices into the recent inputs and then the nodes."""
    back = torch.arange(1 - taps, 1, device=tree.ancestors.device)
    depths = tree.ancestors.sum(1) - 1
    on_path = F.pad(tree.ancestors, (taps - 1, 0), value=True)  # the recent inputs precede every node
    at_depth = torch.cat([back[:-1], depths]) == (depths[:, None] + back)[..., None]
    return (on_path[:, None] & at_depth).int().argmax(-1)
