"""Run many conversations at once, on a continuous batch in this process or on a server.

One conversation is a job: a generator that yields requests and is sent their replies.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from common.messages import Refusal, say
from data.layouts import Conversation, Message
from data.render import decode, encode, parse_answer
from data.template import render, split_thought, style_of, templated_prompt
from target import Target
from target.batch import Batch
from target.info import TargetInfo


@dataclass
class Request:
    """A text to continue or a conversation to answer. The reply is a message, or None if the target cannot take it.

    A reply has the key cut_short if it ran into max_new_tokens, and prompt_ids and answer_ids if they are known.
    """

    prompt: str | Conversation
    max_new_tokens: int
    temperature: float
    seed: int
    enough: tuple[str, ...] = ()  # stop strings: the text after one of these is not used
    is_learnt: bool = False  # the reply becomes training data, and is not just a step in making up a prompt

    @property
    def cutoffs(self) -> dict[str, Any]:
        """An answer takes the checkpoint's. A made-up prompt needs more variety, but the far tail derails it."""
        if self.is_learnt:
            return {}
        return {"top_k": 40 if isinstance(self.prompt, str) else 0, "top_p": 1.0}


Job = Generator[Request, Message | None, Any]


class RowRefusal(Refusal):
    """A server that works will not answer this one request. It is raised inside the job that made the request."""


class Engine(Protocol):
    def add(self, job: Job, request: Request, prompt_ids: list[int]) -> None: ...

    def step(self) -> list[tuple[Job, Message | RowRefusal]]:
        """Work for a while. Returns the replies that are finished, with their text as the target wrote it."""


class Local:
    """The target in this process."""

    def __init__(self, target: Target, rows: int, capacity: int) -> None:
        self.target = target
        self.capacity = capacity  # tokens in a prompt and its answer
        self.batch = Batch(target, rows, capacity)
        self.limits: dict[Job, int] = {}

    def add(self, job: Job, request: Request, prompt_ids: list[int]) -> None:
        sampling = request.max_new_tokens, request.temperature, request.seed
        stop_strings = request.enough or None
        self.batch.add(job, prompt_ids, *sampling, keep=request.is_learnt, stop_strings=stop_strings, **request.cutoffs)
        self.limits[job] = request.max_new_tokens

    def step(self) -> list[tuple[Job, Message | RowRefusal]]:
        return [(job, self._message(tokens, self.limits.pop(job))) for job, tokens in self.batch.step()]

    def _message(self, tokens: list[int], limit: int) -> Message:
        message = {"role": "assistant", "content": _text_of(self.target, tokens), "answer_ids": tokens}
        is_cut = len(tokens) == limit and tokens[-1] not in self.target.stop_ids
        return message | {"cut_short": True} if is_cut else message


def run(jobs: Iterator[Job], engine: Engine, width: int, target: TargetInfo, max_length: int) -> Iterator[Any]:
    """Keep `width` jobs busy, and yield what each returns as it finishes."""
    ready: list[tuple[Job, Message | RowRefusal | None]] = []  # jobs that can go on, each with its last reply
    waiting: dict[Job, tuple[Request, list[int]]] = {}  # jobs that the engine has, each with its prompt's tokens
    unanswered: Counter[str] = Counter()

    def submit(job: Job, request: Request) -> None:
        try:
            prompt_ids = encode_request(target, request, max_length)
            if len(prompt_ids) >= max_length:
                raise Refusal(f"they fill all {max_length} tokens of row_length")
        except Refusal as error:
            unanswered[str(error)] += 1
            ready.append((job, None))
            return
        request = replace(request, max_new_tokens=min(request.max_new_tokens, max_length - len(prompt_ids)))
        waiting[job] = request, prompt_ids
        engine.add(job, _as_text_if_not_a_chat(target, request), prompt_ids)

    while True:
        if ready:
            job, reply = ready.pop()
            try:
                request = job.throw(reply) if isinstance(reply, RowRefusal) else job.send(reply)
            except StopIteration as end:
                yield end.value
            else:
                submit(job, request)
        elif len(waiting) < width and (new_job := next(jobs, None)):
            ready.append((new_job, None))
        elif waiting:
            for job, reply in engine.step():
                request, prompt_ids = waiting.pop(job)
                if not isinstance(reply, RowRefusal):
                    reply = _parse_reply(target, request, prompt_ids, reply)
                ready.append((job, reply))
        else:
            break
    for cause, count in unanswered.items():
        say(f"prompts left unanswered, as {cause}: {count}")


def encode_request(target: TargetInfo, request: Request, max_length: int) -> list[int]:
    text = request.prompt if isinstance(request.prompt, str) else render(target.tokenizer, request.prompt)
    ids = encode(target.tokenizer, text, max_length)
    if not ids or max(ids) >= target.config.vocab_size:
        raise Refusal("the prompt is empty, or has a token that the target has no embedding for")
    return ids


def _as_text_if_not_a_chat(target: TargetInfo, request: Request) -> Request:
    """A server must apply no template to a base model's prompt, or to one that has been through the template."""
    if isinstance(request.prompt, str):
        return request
    if target.tokenizer.chat_template and not templated_prompt(target.tokenizer, request.prompt):
        return request
    return replace(request, prompt=render(target.tokenizer, request.prompt))


def _parse_reply(target: TargetInfo, request: Request, prompt_ids: list[int], reply: Message) -> Message:
    """An engine's reply as a message that the template accepts as history, with its tokens if they can be trusted."""
    tokenizer = target.tokenizer
    reply = dict(reply)
    prompt_ids = reply.pop("prompt_ids", prompt_ids)  # a server's, where it says what it gave the target
    answer_ids = reply.pop("answer_ids", None)
    if not answer_ids or not _spell_the_reply(target, answer_ids, reply):
        if isinstance(request.prompt, str):
            return reply
        return split_thought(style_of(tokenizer), reply, decode(tokenizer, prompt_ids[-16:]))

    if isinstance(request.prompt, str):
        reply["content"] = _text_of(target, answer_ids)
    elif not (reply.get("tool_calls") or reply.get("reasoning_content")):  # else a server has parsed it already
        reply |= parse_answer(tokenizer, prompt_ids, answer_ids, target.stop_ids, request.prompt.get("tools"))
    return reply | {"prompt_ids": prompt_ids, "answer_ids": answer_ids}


def _spell_the_reply(target: TargetInfo, answer_ids: list[int], reply: Message) -> bool:
    """Whether these tokens hold the reply's text. Those of a server that runs another model do not."""
    if not all(0 <= token < target.config.vocab_size for token in answer_ids):
        return False
    spellings = [decode(target.tokenizer, answer_ids, skip_special_tokens) for skip_special_tokens in (False, True)]
    texts = [reply["content"], reply.get("reasoning_content", "")]
    return any(all(text.strip(" \n\ufffd") in spelling for text in texts) for spelling in spellings)


def _text_of(target: TargetInfo, tokens: list[int]) -> str:
    """Without the stop token."""
    return decode(target.tokenizer, tokens[:-1] if tokens[-1] in target.stop_ids else tokens)
