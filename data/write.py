"""Have the target write the conversations that its drafter learns from."""

import hashlib
import json
import random
import re
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from common.files import FULL_DISK
from common.messages import Refusal, refusing, say
from data.folder import Folder
from data.invent import FOLLOW_UP, MAX_PROMPT_TOKENS, improvise, invent, is_capable, user_turn
from data.jobs import Job, Local, Request, encode_request, run
from data.layouts import Conversation, Message
from data.read import Source
from data.render import encode_prompt, render
from data.server import Server
from target import Target
from target.info import TargetInfo

_RAW_TOOL_CALL = re.compile(r'<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|^\s*\{"name":')  # Qwen, Mistral, Llama


def needs_answers(data: str, limit: int | None = None) -> bool:
    """Whether any conversation ends on a prompt. Reads them all, so that a broken line fails before long work."""
    return sum(_is_open(conversation.get("messages", [])) for _, conversation in Source(data, limit)) > 0


def write_conversations(
    target: TargetInfo,
    folder: str | Path,
    *,
    data: str | None,
    count: int,
    regenerate: bool,
    max_new_tokens: int,
    max_length: int,
    temperature: float,
    thinking: float,
    batch_size: int,
    seed: int,
    server: str | None = None,
    server_model: str | None = None,
    server_requests: int = 256,
    limit: int | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> None:
    """Fill folder with `count` invented conversations, or with those of `data`, answered. Resumes where it stopped.

    With a server, the target's TargetInfo will do: no weights are needed.
    """
    if (tokenizer := target.tokenizer) is None:
        raise Refusal(f"{target.name} has no tokenizer to write with: add its tokenizer files to that folder")
    if min(max_new_tokens, batch_size, server_requests, count if data is None else 1, max_length - 1) < 1:
        raise Refusal(
            "conversations, max_new_tokens, row_length, write_batch_size and server_requests must be positive"
        )
    if not (0 <= temperature < float("inf") and 0 <= thinking <= 1):
        raise Refusal("temperature must be 0 or more, and thinking a share between 0 and 1")
    engine: Server | Local | None = Server(server, server_model or target.name) if server else None
    max_length, capable = min(max_length, target.max_length), is_capable(target)
    rows, digest = (set(range(count)), None) if data is None else _survey(Source(data, limit), target, regenerate)
    settings = {
        "target": target.name,
        "identity": target.identity if isinstance(target, Target) else None,
        "server_model": server_model if server else None,
        "data": digest,
        "regenerate": regenerate and data is not None,
        "max_new_tokens": max_new_tokens,
        "max_length": max_length,
        "temperature": temperature,
        "thinking": thinking,
        "seed": seed,
    }
    written = Folder(Path(folder).expanduser(), settings, rank, world_size)
    written.open(lambda: data and _survey(Source(data, limit, first_release=True), target, False)[1])
    if data is None and written.rows - rows:
        say(f"{folder} holds {len(written.rows):,} conversations, more than {count:,}: all of them are used")
    if not (todo := {row for row in rows - written.rows if row % world_size == rank}):
        return
    make_up = improvise if capable else invent
    longest = max_length * 3 // 4 if capable else min(MAX_PROMPT_TOKENS, max_length // 3)  # tokens in a prompt

    def job(row: int, conversation: Conversation | None) -> Job:
        chance = random.Random(f"{seed} {row}")
        thinks = chance.random() < thinking
        request = Request("", max_new_tokens, temperature, chance.getrandbits(31))
        if conversation is None:
            conversation = yield from make_up(tokenizer, chance, written.prompts, longest)
            if not tokenizer.chat_template:
                start = conversation["messages"][0]["content"]
                reply = (yield replace(request, prompt=start)) or {"content": ""}
                cut_short = {"cut_short": [0]} if "cut_short" in reply else {}
                return {"id": row, "text": start + reply["content"], "category": "text"} | cut_short
        if _is_open(conversation.get("messages", [])) or (regenerate and "messages" in conversation):
            conversation = yield from _answer({"thinking": thinks} | conversation, regenerate, request)
        if data is None and capable:
            conversation = yield from _follow_up(target, conversation, request, chance)
        return conversation | {"id": row}

    width = min(server_requests if server else batch_size, len(todo))
    if engine is None:
        if not isinstance(target, Target):
            raise Refusal("writing conversations takes the target's weights or a server: load the one, or give server")
        if data is None and not capable:  # prompts from openers are short, so a smaller cache will do
            template = encode_prompt(tokenizer, [{"role": "user", "content": "?"}])
            max_length = min(max_length, len(template) + longest + max_new_tokens + 8)  # a cut can add tokens
        engine = Local(target, width, max_length)
    sources = [None] * count if data is None else (conversation for _, conversation in Source(data, limit))
    jobs = (job(row, conversation) for row, conversation in enumerate(sources) if row in todo)
    say(f"The target writes conversations into {written.path}. If stopped, it carries on from there.")
    finished = run(jobs, engine, width, target, max_length)
    for conversation in tqdm(finished, "writing", len(todo), unit="row", smoothing=0, disable=rank > 0):
        written.append(conversation)


def write_filler(folder: Path, length: int) -> str:
    """Two conversations whose answers fill rows of this length, for a trial run. Returns their file."""
    file = Path(folder).expanduser() / ".filler.json"  # hidden, so that it is never read with a folder of data
    answer = ("1 2 3 4 5 6 7 8 9 0 " * (min(length, 1_500_000) // 10 + 1)).strip()
    with refusing(FULL_DISK):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([{"prompt": f"Count {how}.", "completion": answer} for how in ("up", "on")]))
    return str(file)


def _survey(source: Source, target: TargetInfo, regenerate: bool) -> tuple[set[int], str]:
    """The rows whose first prompt the target can take, and a hash of the data."""
    rows, digest = set(), hashlib.sha256()
    has_spare_tokens = len(target.tokenizer) > target.config.vocab_size  # else there is no need to tokenise
    for row, (place, conversation) in enumerate(source):
        digest.update(json.dumps(conversation, sort_keys=True, default=str).encode())
        request = next(_answer({"messages": []} | conversation, regenerate, Request("", 1, 0.0, 0)), None)
        try:
            if request and has_spare_tokens:
                encode_request(target, request, target.max_length)
            elif request and isinstance(request.prompt, dict):
                render(target.tokenizer, request.prompt)
            rows.add(row)
        except Refusal as error:
            source.skip(place, error)
    if not source.first_release:
        source.tell()
    return rows, digest.hexdigest()[:16]


def _is_open(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] in ("user", "tool")


def _answer(conversation: Conversation, regenerate: bool, request: Request) -> Job:
    """Answer the prompts after the last answer, and with regenerate replace the answers before them as well.

    No tool is run. So a call that has results stays as it is, and a new call ends the conversation.
    """
    given, cut_short = conversation["messages"], []
    conversation = dict(conversation)
    given_cut_short = conversation.pop("cut_short", [])
    roles = [message["role"] for message in given] + ["end"]
    last_answer = max((turn for turn, role in enumerate(roles) if role == "assistant"), default=-1)
    messages: list[Message] = []
    for turn, message in enumerate(given):
        if regenerate and roles[turn] == "assistant" and roles[turn + 1] != "tool" and _is_open(messages):
            wanted = True
        else:
            cut_short += [len(messages)] if turn in given_cut_short else []
            messages.append(message)
            more_results = roles[turn] == roles[turn + 1] == "tool"
            wanted = turn > last_answer and _is_open(messages) and not more_results
        if wanted:
            reply = yield replace(request, prompt=conversation | {"messages": messages}, seed=request.seed ^ turn)
            if reply is None:
                break
            cut_short += [len(messages)] if reply.pop("cut_short", False) else []
            messages.append(reply)
            if reply.get("tool_calls") or (conversation.get("tools") and _RAW_TOOL_CALL.search(reply["content"])):
                break
    return conversation | {"messages": messages} | ({"cut_short": cut_short} if cut_short else {})


def _follow_up(target: TargetInfo, conversation: Conversation, request: Request, chance: random.Random) -> Job:
    """The target plays the user again after an answer that came to its end, for as long as there is room."""
    while chance.random() < FOLLOW_UP and not ("cut_short" in conversation or _is_open(conversation["messages"])):
        messages = conversation["messages"]
        prompt, ended = yield from user_turn(target.tokenizer, messages, "", MAX_PROMPT_TOKENS, chance)
        asked = conversation | {"messages": [*messages, {"role": "user", "content": prompt}]}
        if not ended or _is_open((answered := (yield from _answer(asked, False, request)))["messages"]):
            break
        conversation = answered
    return conversation
