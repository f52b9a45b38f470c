"""Turn a conversation into token ids and a loss mask, with each answer as it was served.

A conversation rendered once is not what the target saw: Qwen's templates, for one, drop the thinking of earlier
turns. So every answer gets its own prompt, and is whatever the template adds to that prompt, up to the stop token.
What the template leaves out of an answer is put back. Nothing searches for role markers, so a message may quote them.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Collection
from typing import Any

from common.messages import Refusal
from data.layouts import Conversation, Message

Document = tuple[list[int], list[bool]]  # token ids, loss mask

_MARK = "\0"  # stands in for a text, to show where the template puts it
_ANY_CALL = {"type": "function", "function": {"name": "any", "arguments": {}}}
_PIECE = 1 << 16  # characters; a tokenizer takes some 250 bytes of memory for each


def encode_prompt(tokenizer: Any, messages: list[Message], tools: Any = None, thinking: bool = False) -> list[int]:
    """The tokens that the target is given to write the next answer from."""
    return encode(tokenizer, render(tokenizer, {"messages": messages, "tools": tools, "thinking": thinking}))


def encode_opening(tokenizer: Any, conversation: Conversation, thinking: bool = False) -> list[int]:
    """The prompt for a conversation's first answer. Plain text is all prompt."""
    if "text" in conversation:
        return encode(tokenizer, conversation["text"], add_special_tokens=True)
    messages = conversation["messages"]
    first_user = next((i for i, message in enumerate(messages) if message["role"] == "user"), len(messages))
    opening = conversation | {"messages": messages[: first_user + 1], "thinking": thinking}
    return encode(tokenizer, render(tokenizer, opening))


def encode_documents(
    tokenizer: Any, conversation: Conversation, stop_ids: Collection[int], *, max_length: int = sys.maxsize
) -> list[Document]:
    """Turns share a document for as long as the template leaves the earlier tokens as they were.

    The tokens past max_length are good only for counting.
    """
    cut_short = conversation.get("cut_short", [])
    if "text" in conversation:
        ids = encode(tokenizer, conversation["text"], max_length, add_special_tokens=True)
        ids += [] if cut_short else _end_of_text(tokenizer, stop_ids)
        return [(ids, [True] * len(ids))] if conversation["text"].strip() else []

    messages = conversation["messages"]
    answers = _answer_indices(messages)
    documents: list[Document] = []
    for turn, index in enumerate(answers):
        message = messages[index]
        inline = _thinks_inline(message["content"], conversation.get("thinking"))
        thinking = inline or bool(message.get("reasoning_content")) or conversation.get("thinking", False)
        asked = conversation | {"messages": messages[:index], "thinking": thinking}
        prompt = render(tokenizer, asked)
        prompt_ids = encode(tokenizer, prompt, max_length)
        if len(prompt_ids) >= max_length:  # rendering each turn of a long agent log would take quadratic time
            rest = encode(tokenizer, "".join(_written(messages[later]) for later in answers[turn:]), 0)
            return [*documents, (prompt_ids + rest, [False] * len(prompt_ids) + [True] * len(rest))]

        if not inline and "</think>" in message["content"]:  # only quoted: keep the template from splitting there
            message = {"reasoning_content": ""} | message
        stops = {tokenizer.decode([stop_id]): stop_id for stop_id in stop_ids}
        answer, stop = _served(tokenizer, asked, prompt, message, stops, index in cut_short)
        answer_ids = _encode_answer(tokenizer, prompt, prompt_ids, answer, stops, max_length) + stop
        shared = documents and prompt_ids[: len(documents[-1][0])] == documents[-1][0]
        mask = documents.pop()[1] if shared else []
        mask += [False] * (len(prompt_ids) - len(mask)) + [True] * len(answer_ids)
        documents.append((prompt_ids + answer_ids, mask))
    return documents


def render(tokenizer: Any, conversation: Conversation, answer: Message | None = None) -> str:
    """The prompt for the conversation's next answer, or the conversation finished by this answer."""
    messages = conversation["messages"] + ([answer] if answer else [])
    if not tokenizer.chat_template:  # a base model's answer runs straight on from its prompt
        return "".join(
            ("\n\n" if index and message["role"] != "assistant" else "") + message["content"]
            for index, message in enumerate(messages)
        )
    messages = [_with_thought(message, message.get("reasoning_content")) for message in messages]
    fixed = dict(tools=conversation.get("tools") or None, chat_template=None, tokenize=False)
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=not answer, **fixed, **template_options(conversation)
        )
    except Exception as error:  # a template is a program, and fails in any of a program's ways
        raise Refusal(f"the target's chat template refuses these messages: {str(error)!r:.200}") from None


def parse_answer(
    tokenizer: Any, prompt_ids: list[int], answer_ids: list[int], stop_ids: Collection[int], tools: Any = None
) -> Message:
    """What the target wrote after this prompt, as a message for the history of its next prompt."""
    text = tokenizer.decode([token for token in answer_ids if token not in stop_ids])
    return {"role": "assistant", "content": text}


def template_options(conversation: Conversation) -> dict[str, Any]:
    switch = dict.fromkeys(("enable_thinking", "thinking"), conversation.get("thinking", False))
    return switch | conversation.get("chat_template_kwargs", {})


def open_turn(tokenizer: Any, messages: list[Message]) -> tuple[str, str]:
    """All that the template puts before the first word of the user's next turn, and what it closes that turn with."""
    whole = render(tokenizer, {"messages": [*messages, {"role": "user", "content": _MARK}]})
    opening, _, closing = whole.rpartition(_MARK)
    return opening, (closing.split() or [_MARK])[0]


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def is_shown_whole(tokenizer: Any, conversation: Conversation) -> bool:
    """Whether the template has a place for the system prompt, the tools and the documents. Many ignore some."""
    bare = {"messages": [{"role": "user", "content": "?"}]}
    first = conversation.get("messages", bare["messages"])[0]
    parts: list[dict] = []
    parts += [{"messages": [first | {"content": _MARK}, *bare["messages"]]}] if first["role"] == "system" else []
    parts += [{"tools": conversation["tools"]}] if "tools" in conversation else []
    options = conversation.get("chat_template_kwargs", {})
    parts += [{"chat_template_kwargs": {"documents": options["documents"]}}] if "documents" in options else []
    with contextlib.suppress(Refusal):
        return all(render(tokenizer, bare | part) != render(tokenizer, bare) for part in parts)
    return True


def encode(tokenizer: Any, text: str, exact: int = sys.maxsize, **options: bool) -> list[int]:
    """A long text goes in pieces, so that past its first `exact` tokens there are only zeros, to be counted."""
    options = {"add_special_tokens": not tokenizer.chat_template, "verbose": False} | options  # templates add BOS
    head = _PIECE + 8 * exact
    while len(ids := tokenizer.encode(text[:head], **options)) < 2 * exact and head < len(text):
        head *= 2
    for start in range(head, len(text), _PIECE):
        ids += [0] * len(tokenizer.encode(text[start : start + _PIECE], **options))
    return ids


def _with_thought(message: Message, thought: str | None) -> Message:
    """Templates differ in where they look for it."""
    return message | dict.fromkeys(("reasoning", "thinking"), thought) if thought else message


def _answer_indices(messages: list[Message]) -> list[int]:
    """The assistant messages to learn from: not a greeting before the user has spoken, and not an empty one."""
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else len(roles)
    return [index for index in range(start, len(roles)) if roles[index] == "assistant" and _written(messages[index])]


def _thinks_inline(content: str, thinking: bool | None) -> bool:
    """A server with no reasoning parser leaves the thinking in the text, without <think> if the prompt had it."""
    thought, closed, _ = content.partition("</think>")
    unopened = "<think>" not in thought and thought.endswith("\n")
    return bool(closed) and (unopened or thought.lstrip().startswith("<think>") if thinking is None else thinking)


def _written(message: Message) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
    return (message.get("reasoning_content") or "") + message["content"] + calls


def _served(
    tokenizer: Any, asked: Conversation, prompt: str, message: Message, stops: dict[str, int], cut_short: bool
) -> tuple[str, list[int]]:
    """The text that the target wrote after the prompt, and the stop token that it ended on, if it did."""
    if cut_short := cut_short and not message.get("tool_calls"):
        last = "content" if message["content"] else "reasoning_content"
        message = message | {last: message[last] + _MARK}
    pattern = re.compile("|".join(re.escape(stop) for stop in stops if stop) or "(?!)")
    quotes = len(pattern.findall(_written(message)))
    for write in (_as_rendered, _as_given):
        answer = write(tokenizer, asked, prompt, message)
        stop = [] if tokenizer.chat_template else _end_of_text(tokenizer, stops.values())
        if tokenizer.chat_template and (ends := list(pattern.finditer(answer))):
            end = ends[: quotes + 1][-1]
            answer, stop = answer[: end.start()], [stops[end.group()]]
        if _holds(answer, message):
            return (answer.rpartition(_MARK)[0], []) if cut_short else (answer, stop)
    raise Refusal("the target's chat template has no place for this answer's tool calls")


def _holds(answer: str, message: Message) -> bool:
    """Whether all of the message is in this text, give or take the spaces and tags around its thinking."""
    texts = [message.get("reasoning_content") or "", *re.split("</?think>", message["content"])]
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    calls_are_there = all(answer.count(name) >= names.count(name) for name in set(names))
    return bool(answer) and calls_are_there and all(text.strip() in answer for text in texts)


def _as_rendered(tokenizer: Any, asked: Conversation, prompt: str, message: Message) -> str:
    """What the template adds to the prompt. Nothing, if it opens a finished turn differently from a new one."""
    with contextlib.suppress(Refusal):  # gpt-oss's refuses an answer that still has its channel marks
        if (whole := render(tokenizer, asked, message)).startswith(prompt):
            return whole[len(prompt) :]
    return ""


def _as_given(tokenizer: Any, asked: Conversation, prompt: str, message: Message) -> str:
    """The message's own text, and then what the template writes after a text: the tool calls and the turn's end."""
    text = message["content"]
    if thought := message.get("reasoning_content"):
        call = {"role": "assistant", "content": "", "tool_calls": [_ANY_CALL]}  # some show thinking only before a call
        plain, thinks = (
            _as_rendered(tokenizer, asked, prompt, call | {"reasoning_content": each}) for each in ("", thought)
        )
        own_form = plain and thinks.endswith(plain) and thinks.removesuffix(plain)
        text = (own_form or f"<think>\n{thought}\n</think>\n\n") + text
    if opens_thinking(prompt):
        text = re.sub(r"^\s*<think>\n?", "", text)
    marked = {"role": "assistant", "content": _MARK}
    whole = render(tokenizer, asked, marked | {key: message[key] for key in message.keys() & {"tool_calls"}})
    if whole.count(_MARK) > prompt.count(_MARK):
        return text + whole.rpartition(_MARK)[2]
    return text + whole.removeprefix(os.path.commonprefix([whole, render(tokenizer, asked, marked)]))  # calls alone


def _encode_answer(
    tokenizer: Any, prompt: str, prompt_ids: list[int], answer: str, stops: Collection[str], max_length: int
) -> list[int]:
    """Encoded alone, an answer can gain a leading space. After its prompt, it can merge with the last token."""
    quotes = any(stop and stop in answer for stop in stops)
    ids = encode(tokenizer, prompt + answer, max_length)
    if ids[: len(prompt_ids)] == prompt_ids and not quotes:
        return ids[len(prompt_ids) :]
    # The target spelled a quoted stop token out, or it would have stopped there.
    return encode(tokenizer, answer, max_length, add_special_tokens=False, split_special_tokens=quotes)


def _end_of_text(tokenizer: Any, stop_ids: Collection[int]) -> list[int]:
    return [tokenizer.eos_token_id] if tokenizer.eos_token_id in stop_ids else sorted(stop_ids)[:1]
