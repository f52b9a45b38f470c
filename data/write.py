"""Have the target write the conversations that its drafter learns from."""

import hashlib
import json
import random
import re
import string
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from tqdm import tqdm

from common.devices import release_memory
from common.files import FULL_DISK
from common.messages import Refusal, refusing, say
from data.folder import Folder
from data.invent import FOLLOW_UP, MAX_PROMPT_TOKENS, improvise, invent, is_capable, user_turn
from data.jobs import Job, Local, Request, RowRefusal, encode_request, run
from data.kept import KEPT_TOKENS, seal, tokenizer_checksum
from data.layouts import Conversation, Message
from data.read import Skipped, Source
from data.render import encode_prompt
from data.server import Server
from data.template import ANY_PROMPT, on_a_fixed_day, render, style_of
from target import Target
from target.info import TargetInfo

# Rounding depends on what shares a batch, and in bf16 it often flips a token. So rows are written in fixed groups, each
# by one rank on a fresh batch, and a group that was stopped is run again whole. A larger group keeps its batch fuller.
BATCHES_IN_A_GROUP = 16

# How a call begins, where no parser has taken it out of the text: Qwen and Gemma, Mistral, Llama, gpt-oss, DeepSeek.
_RAW_TOOL_CALL = re.compile(
    r'<\|?tool_call|\[TOOL_CALLS\]|<\|python_tag\|>|^\s*\{"name":| to=functions\.|tool▁calls▁begin|<｜DSML｜'
)


def needs_answers(data: str, limit: int | None = None, fields: str | None = None) -> bool:
    """Whether any conversation ends on a prompt. Reads them all, so that a broken line fails before long work."""
    source = Source(data, limit, fields, for_training=True)
    return sum(_ends_on_a_prompt(conversation.get("messages", [])) for _, conversation in source) > 0


@on_a_fixed_day()
def write_conversations(
    target: TargetInfo,
    folder: str | Path,
    *,
    data: str | None,
    count: int,
    regenerate: bool,
    max_new_tokens: int,
    max_length: int,
    temperature: float | list[float],
    thinking: float,
    batch_size: int,
    seed: int,
    server: str | None = None,
    server_model: str | None = None,
    server_requests: int = 256,
    limit: int | None = None,
    fields: str | None = None,
    rank: int = 0,
    world_size: int = 1,
    check_only: bool = False,
) -> None:
    """Fill folder with `count` invented conversations, or with those of `data`, answered. Resumes where it stopped.

    With a server, a TargetInfo will do for the target: no weights are needed. Rows take turns at a list of
    temperatures. `thinking` is the share of rows with thinking on, where the template has a switch for that.
    `check_only` writes nothing, but still refuses a folder that other settings wrote.
    """
    if target.tokenizer is None:
        raise Refusal(f"{target.name} has no tokenizer to write with: add its tokenizer files to that folder")
    temperatures = temperature if isinstance(temperature, list) else [temperature]
    can_think = style_of(target.tokenizer).has_thinking_switch
    client = Server(server, server_model or target.name, target) if server else None
    max_length = min(max_length, target.max_length)

    # Find the rows that are still to be written, and are this rank's.
    if data is None:
        rows = set(range(count))
        data_hash = None
    else:
        rows, data_hash = _survey(Source(data, limit, fields, for_training=True), target, regenerate)
    settings = {
        "target": target.name,
        "identity": target.identity if isinstance(target, Target) else None,
        "server_model": server_model if server else None,
        "data": data_hash,
        "regenerate": regenerate and data is not None,
        "max_new_tokens": max_new_tokens,
        "max_length": max_length,
        "temperature": temperature,
        "thinking": thinking,
        "seed": seed,
    }
    written = Folder(Path(folder).expanduser(), settings, rank, world_size)
    written.open(moot=[] if can_think else ["thinking"])
    if data is None and written.rows - rows:
        say(f"{folder} holds {len(written.rows):,} conversations: the first {count:,} are used")
    group_size = 1 if server else BATCHES_IN_A_GROUP * batch_size
    own_rows = {row for row in rows if row // group_size % world_size == rank}
    todo = own_rows - written.rows - written.refused
    if check_only or not todo:
        return

    # Make a job of each, and run them.
    writer = _Writer(target, regenerate, max_new_tokens, max_length, temperatures, thinking if can_think else 0.0, seed)
    tokenizer_hash = tokenizer_checksum(target.tokenizer)
    given: Iterable[tuple[str, Conversation | None]]
    if data is None:
        given = ((f"conversation {row}", None) for row in range(count))
    else:
        given = Source(data, limit, fields, None if regenerate else tokenizer_hash, for_training=True)
    unfinished_groups = {row // group_size for row in todo}
    to_run = {row for row in own_rows - written.refused if row // group_size in unfinished_groups}
    jobs = ((row, writer.job(row, *located)) for row, located in enumerate(given) if row in to_run)

    def run_groups() -> Iterator[Conversation]:
        for _, group in groupby(jobs, key=lambda numbered: numbered[0] // group_size):
            answered = writer.run_locally([job for _, job in group], batch_size, invents=data is None)
            yield from (conversation for conversation in answered if conversation["id"] in todo)

    say(f"The target writes conversations into {written.path}. If stopped, the same command carries on.")
    finished = run((job for _, job in jobs), client, server_requests, target, max_length) if client else run_groups()
    progress = tqdm(finished, "writing", len(todo), unit="row", smoothing=0, disable=rank > 0)
    _store(progress, written, tokenizer_hash, len(own_rows))


def write_filler(folder: Path, length: int) -> str:
    """Two conversations whose answers fill rows of this length, for a trial run. Returns their file."""
    file = Path(folder).expanduser() / ".filler.json"  # hidden, so that it is never read with a folder of data
    digits = min(length, 1_500_000)  # each is a token or more, and the reader takes 4 million characters a row
    answer = " ".join(random.Random(0).choices(string.digits, k=digits))
    with refusing(FULL_DISK):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([{"prompt": f"Count {how}.", "completion": answer} for how in ("up", "on")]))
    return str(file)


@dataclass
class _RefusedRow:
    row: int
    location: str
    cause: RowRefusal


def _store(finished: Iterable[Conversation | _RefusedRow], written: Folder, tokenizer_hash: str, rows: int) -> None:
    """Append conversations as they finish. A server may refuse a tenth of the rows: more, and it is at fault itself."""
    skipped = Skipped()
    refused = set()
    for result in finished:
        if not isinstance(result, _RefusedRow):
            written.append(seal(result, tokenizer_hash))
            continue
        refused.add(result.row)
        skipped.add(result.location, result.cause)
        if skipped.count > max(1, rows / 10) or (skipped.count == rows and written.world_size == 1):
            raise Refusal(
                f"the server refuses over a tenth of the rows: {skipped}; "
                "check server_model, and that the server's context is as long as row_length"
            )
    if refused:
        file = written.record_refused(refused)
        notice = f"rows were skipped, of {rows:,}: {skipped}. To ask for them again, delete {file}"
        tqdm.write(notice, sys.stderr)  # and not `say`, as each rank has rows of its own


@dataclass
class _Writer:
    """Makes the job for each row. All that is random in a row depends on the seed and the row's number alone."""

    target: TargetInfo
    regenerate: bool
    max_new_tokens: int
    max_length: int
    temperatures: list[float]
    thinking: float
    seed: int

    def job(self, row: int, location: str, given: Conversation | None) -> Job:
        """Returns the row to store, or a _RefusedRow. With no conversation given, one is invented."""
        rng = random.Random(f"{self.seed} {row}")
        thinks = rng.random() < self.thinking
        temperature = self.temperatures[row % len(self.temperatures)]
        request = Request("", self.max_new_tokens, temperature, rng.getrandbits(31), is_learnt=True)
        try:
            if given is None:
                conversation = yield from self._invented(thinks, request, rng)
            elif "messages" in given and (self.regenerate or _ends_on_a_prompt(given["messages"])):
                conversation = yield from _answer({"thinking": thinks} | given, self.regenerate, request)
                if "thinking" not in given and _keeps_an_answer(given, conversation):
                    del conversation["thinking"]  # it was not that answer's; each shows for itself whether it thought
            else:
                conversation = given
        except RowRefusal as cause:
            return _RefusedRow(row, location, cause)
        return conversation | {"id": row}

    def run_locally(self, jobs: list[Job], batch_size: int, invents: bool) -> Iterator[Conversation]:
        release_memory()  # the last group's caches
        width = min(batch_size, len(jobs))
        engine = self._local_engine(width, invents)
        yield from run(iter(jobs), engine, width, self.target, engine.capacity)

    def _local_engine(self, rows: int, invents: bool) -> Local:
        if not isinstance(self.target, Target):
            raise Refusal("writing conversations takes the target's weights or a server: load the one, or give server")
        capacity = self.max_length
        if invents and not is_capable(self.target):  # prompts from openers are short, so a smaller cache will do
            template_tokens = len(encode_prompt(self.target.tokenizer, [ANY_PROMPT]))
            spare = 8  # a prompt that is cut and encoded again can gain tokens
            capacity = min(capacity, template_tokens + self._longest_prompt() + self.max_new_tokens + spare)
        return Local(self.target, rows, capacity)

    def _longest_prompt(self) -> int:
        """In tokens, of an invented one."""
        if is_capable(self.target):
            return self.max_length * 3 // 4
        return min(MAX_PROMPT_TOKENS, self.max_length // 3)

    def _invented(self, thinks: bool, request: Request, rng: random.Random) -> Job:
        capable = is_capable(self.target)
        make_up = improvise if capable else invent
        conversation = yield from make_up(self.target.tokenizer, rng, self._longest_prompt())
        if not self.target.tokenizer.chat_template:
            return (yield from _continue_text(conversation["messages"][0]["content"], request))
        conversation = yield from _answer({"thinking": thinks} | conversation, False, request)
        if capable:
            conversation = yield from _follow_up(self.target, conversation, request, rng)
        return conversation


def _continue_text(start: str, request: Request) -> Job:
    """A base model's row: plain text."""
    conversation: Conversation = {"text": start, "category": "text"}
    reply = yield replace(request, prompt=start)
    if reply is not None:
        conversation["text"] += _note_reply(conversation, 0, reply)["content"]
    return conversation


def _answer(conversation: Conversation, regenerate: bool, request: Request) -> Job:
    """Answer the prompts after the last answer, and with regenerate replace the answers before them as well.

    No tool is run. So a call that has results stays as it is, and a new call ends the conversation. An answer that
    is not to be learnt stays too. A given answer keeps its place in messages, as new ones go in only after the last.
    """
    given = conversation["messages"]
    roles = [message["role"] for message in given] + ["end"]
    last_answer = max((index for index, role in enumerate(roles) if role == "assistant"), default=-1)
    messages: list[Message] = []
    answered = {key: value for key, value in conversation.items() if key != "cut_short"} | {"messages": messages}

    for index, message in enumerate(given):
        is_answer = roles[index] == "assistant"
        stays = roles[index + 1] == "tool" or index in conversation.get("not_learnt", [])
        is_replaced = regenerate and is_answer and not stays and _ends_on_a_prompt(messages)
        if not is_replaced:
            if index in conversation.get("cut_short", []):
                answered["cut_short"] = [*answered.get("cut_short", []), len(messages)]
            messages.append(message)
            more_results_follow = roles[index] == roles[index + 1] == "tool"
            if index <= last_answer or more_results_follow or not _ends_on_a_prompt(messages):
                continue

        reply = yield replace(request, prompt=answered, seed=request.seed ^ index)
        if reply is None:
            break
        messages.append(_note_reply(answered, len(messages), reply))
        if _makes_a_call(reply, has_tools=bool(conversation.get("tools"))):
            break
    return answered


def _note_reply(conversation: Conversation, index: int, reply: Message) -> Message:
    """Move what is no part of a message from the reply to its conversation, under its place there."""
    message = dict(reply)
    if message.pop("cut_short", False):
        conversation["cut_short"] = [*conversation.get("cut_short", []), index]
    if "answer_ids" in message:
        tokens = {"index": index, "prompt": message.pop("prompt_ids"), "answer": message.pop("answer_ids")}
        conversation[KEPT_TOKENS] = [*conversation.get(KEPT_TOKENS, []), tokens]
    return message


def _follow_up(target: TargetInfo, conversation: Conversation, request: Request, rng: random.Random) -> Job:
    """The target plays the user again after an answer that came to its end, for as long as there is room."""
    while rng.random() < FOLLOW_UP:
        messages = conversation["messages"]
        if "cut_short" in conversation or _ends_on_a_prompt(messages):
            break
        prompt, ended = yield from user_turn(target.tokenizer, messages, "", MAX_PROMPT_TOKENS, rng)
        if not ended:
            break
        asked = conversation | {"messages": [*messages, {"role": "user", "content": prompt}]}
        answered = yield from _answer(asked, False, request)
        if _ends_on_a_prompt(answered["messages"]):
            break
        conversation = answered
    return conversation


def _keeps_an_answer(given: Conversation, answered: Conversation) -> bool:
    answers = {id(message) for message in given["messages"] if message["role"] == "assistant"}
    return any(id(message) in answers for message in answered["messages"])


def _ends_on_a_prompt(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] in ("user", "tool")


def _makes_a_call(reply: Message, has_tools: bool) -> bool:
    text = reply["content"] or reply.get("reasoning_content", "")  # gpt-oss's call can be left inside its thought
    return bool(reply.get("tool_calls") or (has_tools and _RAW_TOOL_CALL.search(text)))


def _survey(source: Source, target: TargetInfo, regenerate: bool) -> tuple[set[int], str]:
    """The numbers of the rows whose first prompt the target can take, and a hash of the data."""
    rows = set()
    has_spare_tokens = len(target.tokenizer) > target.config.vocab_size  # else there is no need to tokenise

    def checked() -> Iterator[Conversation]:
        for row, (location, conversation) in enumerate(source):
            job = _answer({"messages": []} | conversation, regenerate, Request("", 1, 0.0, 0))
            first_request = next(job, None)
            try:
                if first_request and has_spare_tokens:
                    encode_request(target, first_request, target.max_length)
                elif first_request and isinstance(first_request.prompt, dict):
                    render(target.tokenizer, first_request.prompt)
                rows.add(row)
            except Refusal as error:
                source.skipped.add(location, error)
            yield conversation

    data_hash = _data_hash(checked())
    source.report()
    return rows, data_hash


def _data_hash(conversations: Iterable[Conversation]) -> str:
    digest = hashlib.sha256()
    for conversation in conversations:
        digest.update(json.dumps(conversation, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]
