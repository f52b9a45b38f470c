"""From train.py's settings to a corpus: have the target write what is missing, and tokenise it."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.devices import release_memory
from common.messages import NotFound, Refusal
from data import read_conversations
from data.pack import Corpus, show_masks, tokenize
from data.write import needs_answers, write_conversations
from target.info import TargetInfo
from training.ranks import Ranks
from training.state import Progress


def eval_conversations(settings: Any) -> list[dict[str, Any]]:
    """The first eval_prompts conversations of eval_data."""
    return list(islice(read_conversations(settings.eval_data), settings.eval_prompts))


def must_write(settings: Any) -> bool:
    return settings.data is None or needs_answers(settings.data, settings.data_limit) or settings.regenerate


def prepare_data(target: TargetInfo, settings: Any, ranks: Ranks, out: Path, resumed: Progress | None = None) -> Corpus:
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


def tokenized(target: TargetInfo, settings: Any, ranks: Ranks, source: str, out: Path, **options: Any) -> Corpus:
    length, size = min(settings.row_length, target.max_length), target.config.vocab_size
    ranks.wait()
    if ranks.rank == 0:
        tokenize(source, target.tokenizer, target.stop_ids, out / "tokens", length, vocab_size=size, **options)
    ranks.wait()
    return Corpus(out / "tokens")


def preview(target: TargetInfo, settings: Any, ranks: Ranks) -> None:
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
