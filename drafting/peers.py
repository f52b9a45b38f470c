"""The decoders that bench.py runs beside ours, each on the untouched model."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from model import read_config
from target import Target

Peer = Callable[[list[int]], list[int]]  # prompt -> answer


def peers(target: Target, drafter: str, max_new_tokens: int, temperature: float) -> dict[str, Peer]:
    sampling = (
        dict(do_sample=True, temperature=temperature, top_k=0, top_p=1.0) if temperature else dict(do_sample=False)
    )

    def with_transformers(prompt: list[int], **options: Any) -> list[int]:
        ids = torch.tensor([prompt], device=target.device)
        limit = min(max_new_tokens, target.max_length - len(prompt))
        output = target.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            repetition_penalty=1.0,  # a model's own generation config may turn it on
            pad_token_id=0,
            **sampling | options,
        )
        return output[0, len(prompt) :][:limit].tolist()

    found: dict[str, Peer] = {"generate": with_transformers}
    if "linear_attention" in (getattr(target.config, "layer_types", None) or ()):
        return found  # the others cannot take a rejected token back out of a recurrent state
    found["generate, prompt lookup"] = partial(with_transformers, prompt_lookup_num_tokens=10)
    if importlib.util.find_spec("dflash"):
        from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate

        kind = DFlash2DraftModel if read_config(drafter).selector_rank else DFlashDraftModel
        theirs = kind.from_pretrained(drafter, dtype=target.dtype).to(target.device).eval()

        def with_zlab(prompt: list[int]) -> list[int]:
            ids = torch.tensor([prompt], device=target.device)
            target.head.requires_grad_(True)  # as transformers loads it: their slice goes through a frozen head slowly
            output = dflash_generate(theirs, target.model, ids, max_new_tokens, target.stop_ids, temperature)
            target.head.requires_grad_(False)
            return output[0, len(prompt) :].tolist()

        found["z-lab dflash_generate"] = with_zlab
    return found
