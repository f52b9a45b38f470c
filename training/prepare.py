"""From train.py's settings to a corpus: fetch the rows, have the target write what is missing, and tokenise it all."""

import glob
import json
import os
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.devices import release_memory
from common.messages import NotFound, Refusal, say
from configurator import Settings
from data import read_conversations
from data.files import hub_copy
from data.kept import seal, tokenizer_checksum
from data.layouts import Conversation
from data.pack import ALL_TESTED, Corpus, show_masks, tokenize
from data.read import RANK_FILES, Source
from data.split import asked_in, tested_rows
from data.template import on_a_fixed_day
from data.write import needs_answers, write_conversations
from evaluation.prompts import questions_of
from target.info import TargetInfo
from training.ranks import Ranks
from training.state import Progress

PREVIEWED = 8  # conversations that show_mask reads or writes


def must_write(settings: Settings) -> bool:
    """Whether the target has answers to write. Reads all the data, so that bad data is refused here."""
    if settings.show_mask and _is_on_hub(settings.data):  # a preview keeps nothing in out_dir, and reads its own rows
        return False
    data = _on_disk(settings.data, settings.data_limit, Path(settings.out_dir)) if settings.data is not None else None
    return _must_write(data, settings)


def eval_conversations(settings: Settings, count: int | None = None) -> list[Conversation]:
    """The first `count` of eval_data, or all. It may have the fields of data or a layout of its own."""
    path = settings.eval_data
    if not settings.show_mask:
        path = _on_disk(path, 2 * max(settings.eval_prompts, 1), Path(settings.out_dir))  # some rows may be skipped
    if settings.fields:
        prompt_field = settings.fields.partition(",")[0]
        with suppress(Refusal):
            return list(islice(read_conversations(path, prompt_field), count))
    return list(islice(read_conversations(path), count))


def prepare_data(
    target: TargetInfo, settings: Settings, ranks: Ranks, out: Path, resumed: Progress | None = None
) -> Corpus:
    """Have the target write what is missing, and tokenise it all. A run that resumes must get the rows that it had."""
    stored = _corpus_of(resumed, out) if resumed else None
    if resumed and stored:
        if settings.eval_data and settings.eval_data != resumed.settings.get("eval_data"):
            _check_not_trained_on(stored, target, settings)
        is_same_name = settings.data == resumed.settings["data"]
        if is_same_name and not _is_on_disk(settings.data):
            return stored
        if is_same_name and stored.is_from_earlier_release:  # which read and tokenised it otherwise
            say(f"The run keeps the tokens that an earlier release made of {settings.data}: no edit since is read")
            return stored

    checksum = resumed.data if resumed else None
    tests = [asked_in(row, target.tokenizer) for row in eval_conversations(settings)] if settings.eval_data else []
    data = _on_disk(settings.data, settings.data_limit, out) if settings.data is not None else None
    if data is not None and not _must_write(data, settings):
        options = dict(limit=settings.data_limit, fields=settings.fields, tests=tests, resumes=checksum)
        return tokenized(target, settings, ranks, data, out, **options)

    if data is not None:  # its test split does not reach the written folder
        source = Source(data, settings.data_limit, settings.fields, for_training=True)
        asked = [asked_in(conversation, target.tokenizer) for _, conversation in source]
        tests += [asked_in(test, target.tokenizer) for test in source.tests]
        if not resumed and len(tested_rows(asked, tests)) == len(asked):
            raise Refusal(f"{settings.data}: {ALL_TESTED}")

    # An earlier release may have skipped rows that would be written today. Its run goes on without them.
    folder = out / "conversations"
    keeps_old_tokens = stored is not None and stored.is_from_earlier_release and folder.exists()
    write_conversations(
        target,
        folder,
        data=data,
        limit=settings.data_limit,
        fields=settings.fields,
        count=settings.conversations,
        regenerate=settings.regenerate,
        max_new_tokens=settings.max_new_tokens,
        max_length=settings.row_length,
        temperature=settings.temperature,
        thinking=settings.thinking,
        batch_size=settings.write_batch_size,
        seed=settings.seed,
        server=settings.server,
        server_model=settings.server_model,
        server_requests=settings.server_requests,
        rank=ranks.rank,
        world_size=ranks.size,
        check_only=keeps_old_tokens,
    )
    if stored and keeps_old_tokens:
        return stored
    release_memory()
    written = os.path.join(glob.escape(str(folder)), RANK_FILES)
    limit = settings.conversations if data is None else None  # an earlier command may have had more invented
    return tokenized(target, settings, ranks, written, out, limit=limit, tests=tests, resumes=checksum)


def tokenized(target: TargetInfo, settings: Settings, ranks: Ranks, source: str, out: Path, **options: Any) -> Corpus:
    """Rank 0 tokenises the source into out/tokens, and all ranks open that. The options are those of `tokenize`."""
    folder = out / "tokens"
    row_length = min(settings.row_length, target.max_length)
    vocab_size = target.config.vocab_size
    ranks.wait()
    if ranks.rank == 0:
        tokenize(source, target.tokenizer, target.stop_ids, folder, row_length, vocab_size=vocab_size, **options)
    ranks.wait()
    return Corpus(folder)


def preview(target: TargetInfo, settings: Settings, ranks: Ranks) -> None:
    """Print the loss masks of the first few conversations."""
    if ranks.size > 1:
        raise Refusal("show_mask takes one process: run it with python, not torchrun")
    with TemporaryDirectory() as scratch:
        few = settings.but(conversations=PREVIEWED, data_limit=None, fields=None, eval_data=None)
        if settings.data:
            tokenizer_hash = tokenizer_checksum(target.tokenizer)
            data = _on_disk(settings.data, 2 * PREVIEWED, Path(scratch))
            conversations = Source(data, None, settings.fields, tokenizer_hash, for_training=True).conversations()
            rows = [seal(conversation, tokenizer_hash) for conversation in islice(conversations, PREVIEWED)]
            few.data = str(Path(scratch, "few.json"))
            Path(few.data).write_text(json.dumps(rows, default=str))
        show_masks(prepare_data(target, few, ranks, Path(scratch)), target.tokenizer)


@on_a_fixed_day()
def _check_not_trained_on(corpus: Corpus, target: TargetInfo, settings: Settings) -> None:
    """A run's tokens are fixed, so it is too late to leave out the chats of another eval_data."""
    for conversation in eval_conversations(settings, settings.eval_prompts):
        for question, thinking in product(questions_of(conversation), (False, True)):
            if corpus.trains_on(question.encode(target.tokenizer, thinking, target.max_length)):
                raise Refusal(f"the run has trained on prompts of {settings.eval_data}: give other eval_data")


def _must_write(data: str | None, settings: Settings) -> bool:
    return data is None or needs_answers(data, settings.data_limit, settings.fields) or settings.regenerate


def _corpus_of(resumed: Progress, out: Path) -> Corpus | None:
    """The one that the run has been training on, if it is there and whole."""
    with suppress(Refusal):
        corpus = Corpus(out / "tokens")
        if corpus.checksum == resumed.data:
            return corpus
    return None


def _on_disk(data: str, limit: int | None, out: Path) -> str:
    """Rows from the hub are fetched into out/hub, once."""
    if not _is_on_hub(data):
        return data
    if limit is not None and limit < 1:
        raise Refusal(f"conversations is {limit}: give 1 or more")
    return str(hub_copy(data, limit, out / "hub"))


def _is_on_hub(data: str | None) -> bool:
    return data is not None and data.startswith("hf:")


def _is_on_disk(data: str | None) -> bool:
    """False for data that the target invented, that is on the hub, or that stayed behind when the run was moved."""
    if data is None or _is_on_hub(data):
        return False
    try:
        Source(data)
    except NotFound:
        return False
    return True
