"""From train.py's settings to a target, its data and a drafter."""

import gc
import json
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from data import read_conversations
from data.checkpoint import FULL, SLIDING, DrafterConfig, read_config
from data.pack import Corpus, show_masks, tokenize
from data.write import needs_answers, write_conversations
from model import Drafter
from target import Target
from target.card import Card, read_card
from target.kept import KeptStates
from target.linear import cpu_has
from target.messages import NotFound, Refusal, say
from training.ranks import Ranks
from training.state import Progress


def training_dtype(name: str, device: torch.device) -> str:
    """On a CPU that has it natively, `auto` is bf16, which trains three times as fast as fp32."""
    return "bfloat16" if name == "auto" and device.type == "cpu" and cpu_has("avx512_bf16") else name


def load_target(settings: Any, device: torch.device, resumed: Progress | None = None) -> Target:
    target = Target.from_pretrained(settings.target, device, training_dtype(settings.dtype, device))
    target.load_weights()
    say(f"{target.name} runs on {target.device}, in {str(target.dtype).removeprefix('torch.')}")
    if resumed:
        check_same_target(target, resumed)
    return target


def drafter_config(target: Target, settings: Any, resumed: Progress | None = None) -> DrafterConfig:
    if resumed:
        return replace(DrafterConfig.from_json(resumed.config), target=target.name, target_identity=target.identity)
    if settings.init_from != "scratch":
        given = {name: value for name in ("block_size", "shortlist") if (value := getattr(settings, name)) is not None}
        return replace(read_config(settings.init_from).retargeted(target), **given)
    if (taps := settings.target_layer_ids) and max(taps) < 0:  # a shallow target gives what it has
        taps = sorted({max(0, target.config.num_hidden_layers + tap) for tap in taps})
    names = "block_size mask_token_id intermediate_size selector_rank selector_top_k shortlist"
    return DrafterConfig.for_target(
        target,
        target_layer_ids=taps,
        layer_types=[SLIDING] * settings.sliding_layers + [FULL] * (settings.layers - settings.sliding_layers),
        sliding_window=settings.sliding_window if settings.sliding_layers else None,
        **{name: getattr(settings, name) for name in names.split()},
    )


def build_drafter(target: Target, settings: Any, resumed: Progress | None = None) -> Drafter:
    """In fp32, for the optimiser to take its masters from. A resumed one's weights come with the optimiser's state."""
    torch.manual_seed(settings.seed % 2**64)
    config = drafter_config(target, settings, resumed)
    if resumed or settings.init_from == "scratch":
        return Drafter(config, target).to(target.device)
    return Drafter.from_pretrained(settings.init_from, target, config, torch.float32).train()


def keep_states(target: Target, settings: Any, resumed: Progress | None) -> None:
    if settings.keep_gib:
        target.kept = KeptStates(drafter_config(target, settings, resumed).target_layer_ids, settings.keep_gib)


def check_inputs(settings: Any, resumed: Progress | None) -> Card:
    """Whatever can be refused before the target's weights are loaded."""
    if settings.init_from not in ("scratch", "resume"):
        read_config(settings.init_from)
    # `conversations` caps the data only if it was given along with that: a recipe's own is for when there is none.
    capped = settings.data and settings.given_along_with("conversations", "data")
    settings.data_limit = resumed.settings.get("data_limit") if resumed else settings.conversations if capped else None
    if not resumed:
        must_write(settings)
    card = read_card(settings.target)
    if card.tokenizer is None:
        raise Refusal(f"{card.name} has no tokenizer to read conversations with: add its files to that folder")
    return card


def check_same_target(target: Target, resumed: Progress) -> None:
    """By what it is, not by where it lies. Early releases recorded only its shape."""
    config = DrafterConfig.from_json(resumed.config)
    config.check_fits(target)
    if config.target_identity not in (None, target.identity):
        advice = "give that target, or fine-tune for this one with --init_from=OUT_DIR and another --out_dir"
        raise Refusal(f"{target.name} has other weights than {config.target} had when the run began: {advice}")


def must_write(settings: Any) -> bool:
    return settings.data is None or needs_answers(settings.data, settings.data_limit) or settings.regenerate


def prepare_data(target: Card, settings: Any, ranks: Ranks, out: Path, resumed: Progress | None = None) -> Corpus:
    """Have the target write what is missing, and tokenise it all. A run that resumes must get the rows that it had."""
    source, limit = settings.data, settings.data_limit
    if resumed and source == resumed.settings["data"] and not _is_there(source):  # the run has moved, or wrote it
        with suppress(Refusal):
            if (corpus := Corpus(out / "tokens")).fingerprint == resumed.data:
                return corpus
    if must_write(settings):
        source, limit = str(out / "conversations"), None
        names = "data regenerate max_new_tokens temperature thinking seed server server_model server_requests"
        write_conversations(
            target,
            Path(source),
            count=settings.conversations,
            max_length=settings.row_length,
            batch_size=settings.write_batch_size,
            limit=settings.data_limit,
            rank=ranks.rank,
            world_size=ranks.size,
            **{name: getattr(settings, name) for name in names.split()},
        )
        release_memory()
    return tokenized(target, settings, ranks, source, out, limit=limit, resumes=resumed and resumed.data)


def _is_there(data: str | None) -> bool:
    try:
        return data is not None and bool(read_conversations(data))
    except NotFound:
        return False


def tokenized(target: Card, settings: Any, ranks: Ranks, source: str, out: Path, **options: Any) -> Corpus:
    length, size = min(settings.row_length, target.max_length), target.config.vocab_size
    ranks.wait()
    if ranks.rank == 0:
        tokenize(source, target.tokenizer, target.stop_ids, out / "tokens", length, vocab_size=size, **options)
    ranks.wait()
    return Corpus(out / "tokens")


def preview(target: Card, settings: Any, ranks: Ranks) -> None:
    """The loss masks of the first few conversations."""
    if ranks.size > 1:
        raise Refusal("show_mask takes one process: run it with python, not torchrun")
    with TemporaryDirectory() as scratch:
        few = settings.data and Path(scratch, "few.json")
        if few:
            few.write_text(json.dumps(list(islice(read_conversations(settings.data), 8)), default=str))
        corpus = prepare_data(
            target, settings.but(data=few and str(few), conversations=8, data_limit=None), ranks, Path(scratch)
        )
        show_masks(corpus, target.tokenizer)


def release_memory() -> None:
    """Or CUDA's allocator keeps it in pieces of sizes that training has no use for."""
    gc.collect()
    torch.cuda.empty_cache()
