"""Run many conversations at once, on a continuous batch in this process or on a server.

One conversation is a job: a generator that yields requests and is sent their replies.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from common.messages import Refusal, say
from data.layouts import Conversation, Message
from data.render import encode, opens_thinking, render
from target import Target
from target.batch import Batch
from target.info import TargetInfo


@dataclass
class Request:
    """A text to continue or a conversation to answer. The reply is a message, or None if the target cannot take it.

    A reply that ran into max_new_tokens has the key cut_short.
    """

    prompt: str | Conversation
    max_new_tokens: int
    temperature: float
    seed: int
    enough: tuple[str, ...] = ()  # the rest after one of these is not used, so an engine may stop there


Job = Generator[Request, Message | None, Any]


class Local:
    """The target in this process, behind the same two methods as a Server."""

    def __init__(self, target: Target, rows: int, capacity: int) -> None:
        self.target, self.batch = target, Batch(target, rows, capacity)
        self.limits: dict[Job, int] = {}

    def add(self, job: Job, request: Request, prompt_ids: list[int]) -> None:
        is_answer = not isinstance(request.prompt, str)
        top_k = 0 if is_answer else 40  # the far tail derails a prompt
        sampling = request.max_new_tokens, request.temperature, request.seed, top_k
        self.batch.add(job, prompt_ids, *sampling, keep=is_answer, stop_strings=request.enough or None)
        self.limits[job] = request.max_new_tokens

    def step(self) -> list[tuple[Job, Message]]:
        return [(job, self._message(tokens, self.limits.pop(job))) for job, tokens in self.batch.step()]

    def _message(self, tokens: list[int], limit: int) -> Message:
        tokens = tokens[:-1] if tokens[-1] in self.target.stop_ids else tokens
        text = self.target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return {"role": "assistant", "content": text} | ({"cut_short": True} if len(tokens) == limit else {})


def run(jobs: Iterator[Job], engine: Any, width: int, target: TargetInfo, max_length: int) -> Iterator[Conversation]:
    """Keep `width` jobs busy, and yield their conversations as they finish."""
    ready: list[tuple[Job, Message | None]] = []
    waiting: dict[Job, list[int]] = {}  # the prompt that each job has with the engine
    unanswered: Counter[str] = Counter()
    while True:
        if ready:
            job, reply = ready.pop()
            try:
                request = job.send(reply)
            except StopIteration as end:
                yield end.value
                continue
            try:
                prompt_ids = encode_request(target, request, max_length)
                if len(prompt_ids) >= max_length:
                    raise Refusal(f"they fill all {max_length} tokens of row_length")
            except Refusal as error:
                unanswered[str(error)] += 1
                ready.append((job, None))
                continue
            room = min(request.max_new_tokens, max_length - len(prompt_ids))
            engine.add(job, replace(request, max_new_tokens=room), prompt_ids)
            waiting[job] = prompt_ids
        elif len(waiting) < width and (fresh := next(jobs, None)):
            ready.append((fresh, None))
        elif waiting:
            for job, reply in engine.step():
                ready.append((job, _split_thinking(reply, target.tokenizer.decode(waiting.pop(job)[-8:]))))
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


def _split_thinking(reply: Message, prompt_end: str) -> Message:
    """Move thinking out of the content, if it can be put back to the byte. The reply may be cut inside it."""
    text = reply["content"]
    thinks = "reasoning_content" not in reply and (opens_thinking(prompt_end) or text.startswith("<think>"))
    reasoning, closed, content = text.removeprefix("<think>\n").partition("\n</think>\n\n")
    if not (thinks and reasoning) or "think>" in reasoning or (closed and not content):
        return reply
    return reply | {"content": content, "reasoning_content": reasoning}
