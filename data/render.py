"""Turn a conversation into token ids and a loss mask, with each answer as it was served.

A conversation rendered once is not what the target saw: Qwen's templates, for one, drop the thinking of earlier
turns. So every answer gets its own prompt. An answer that the target wrote here comes with the tokens of both
(kept.py). Any other is written out after its prompt, up to the stop token (answers.py). Nothing searches for role
markers, so a message may quote them.
"""

import sys
from collections.abc import Collection, Iterator
from contextlib import suppress

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from data.answers import Turn, all_text, thinks
from data.kept import KEPT_TOKENS
from data.layouts import Conversation, Message, to_message
from data.template import ANY_PROMPT, MARK, render, split_thought, style_of, without_tags

Document = tuple[list[int], list[bool]]  # token ids, loss mask

_PIECE = 1 << 16  # characters; a tokenizer takes some 250 bytes of memory for each


def encode_prompt(
    tokenizer: Tokenizer,
    messages: list[Message],
    tools: list[dict] | None = None,
    thinking: bool = False,
    max_length: int = sys.maxsize,
) -> list[int]:
    """The tokens that the target is given to write the next answer of a live conversation from."""
    conversation = {"messages": messages, "tools": tools, "thinking": thinking, "is_live": True}
    return encode_to_answer(tokenizer, conversation, max_length)


def encode_opening(tokenizer: Tokenizer, conversation: Conversation, thinking: bool = False) -> list[int]:
    """The prompt for a conversation's first answer. Plain text is all prompt."""
    messages = conversation.get("messages", [])
    opening = conversation | {"messages": messages[: _first_user(messages) + 1], "thinking": thinking}
    return encode_to_answer(tokenizer, opening)


def encode_to_answer(tokenizer: Tokenizer, conversation: Conversation, max_length: int = sys.maxsize) -> list[int]:
    """The prompt for the conversation's next answer. One far past max_length is refused from its start alone."""
    if "text" in conversation:
        text = conversation["text"]
        ids, length = _encode_head(tokenizer, text, max_length, add_special_tokens=not _has_bos(tokenizer, text))
    else:
        text = render(tokenizer, conversation)
        ids, length = _encode_head(tokenizer, text, max_length)
    if length < len(text):
        raise Refusal(f"the prompt has over {len(ids):,} tokens and the target's context {max_length:,}: shorten it")
    return ids


def encode_documents(
    tokenizer: Tokenizer, conversation: Conversation, stop_ids: Collection[int], *, max_length: int = sys.maxsize
) -> list[Document]:
    """Turns share a document for as long as the template leaves the earlier tokens as they were.

    The tokens past max_length are good only for counting.
    """
    if "text" in conversation:
        ids = _text_document(tokenizer, conversation, stop_ids, max_length)
        return [(ids, [True] * len(ids))] if conversation["text"].strip() else []

    documents: list[Document] = []
    for prompt_ids, answer_ids in _prompts_and_answers(tokenizer, conversation, stop_ids, max_length):
        mask: list[bool] = []
        if documents and len(prompt_ids) < max_length:
            earlier_ids, _ = documents[-1]
            if prompt_ids[: len(earlier_ids)] == earlier_ids:
                _, mask = documents.pop()
        mask += [False] * (len(prompt_ids) - len(mask))
        mask += [True] * len(answer_ids)
        documents.append((prompt_ids + answer_ids, mask))
    return documents


def parse_answer(
    tokenizer: Tokenizer,
    prompt_ids: list[int],
    answer_ids: list[int],
    stop_ids: Collection[int],
    tools: list[dict] | None = None,
) -> Message:
    """What the target wrote after this prompt, as a message that its template accepts in the next prompt's history."""
    text_ids = answer_ids[:-1] if answer_ids and answer_ids[-1] in stop_ids else answer_ids
    style = style_of(tokenizer)
    readings = []  # best first
    if getattr(tokenizer, "response_template", None):
        with suppress(Exception):  # the parser has no one class of error for an answer that is cut or malformed
            parsed = tokenizer.parse_response(answer_ids, prefix=prompt_ids, tools=list(tools or []) or None)
            readings.append(split_thought(style, to_message({"role": "assistant"} | parsed)))
    raw = {"role": "assistant", "content": decode(tokenizer, text_ids)}
    readings.append(split_thought(style, raw, decode(tokenizer, prompt_ids[-16:])))

    for message in readings:
        with suppress(Refusal):
            render(tokenizer, {"messages": [ANY_PROMPT, message, ANY_PROMPT]})
            if all_text(message) or message is readings[-1]:  # a parser drops the text outside the fields it knows
                return message
    return {"role": "assistant", "content": without_tags(raw["content"])}


def open_turn(tokenizer: Tokenizer, messages: list[Message]) -> tuple[str, str]:
    """All that the template puts before the first word of the user's next turn, and what it closes that turn with."""
    prompt = render(tokenizer, {"messages": [*messages, {"role": "user", "content": MARK}]})
    opening, _, after_turn = prompt.rpartition(MARK)
    closing = after_turn.split()[0] if after_turn.strip() else MARK
    return opening, closing


def encode(tokenizer: Tokenizer, text: str, exact: int = sys.maxsize, **options: bool) -> list[int]:
    """A long text goes in pieces, to save memory. Past its first `exact` tokens there may be zeros, to be counted."""
    ids, head_length = _encode_head(tokenizer, text, exact, **options)
    for start in range(head_length, len(text), _PIECE):
        piece_ids, _ = _encode_head(tokenizer, text[start : start + _PIECE], exact, **options)
        ids += [0] * len(piece_ids)
    return ids


def _encode_head(tokenizer: Tokenizer, text: str, exact: int, **options: bool) -> tuple[list[int], int]:
    """The tokens of as many characters as it takes to get the first `exact` right, and that number of characters."""
    options = {"add_special_tokens": not tokenizer.chat_template, "verbose": False} | options  # templates add BOS
    length = _PIECE + 8 * exact
    ids = tokenizer.encode(text[:length], **options)
    while len(ids) < 2 * exact and length < len(text):  # twice, as the tokens next to the cut can be wrong
        length *= 2
        ids = tokenizer.encode(text[:length], **options)
    return ids, length


def decode(tokenizer: Tokenizer, ids: list[int], skip_special_tokens: bool = False) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False))


def _prompts_and_answers(
    tokenizer: Tokenizer, conversation: Conversation, stop_ids: Collection[int], max_length: int
) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens of each answer that is learnt, after those of its prompt."""
    messages = conversation["messages"]
    kept = {answer["index"]: answer for answer in conversation.get(KEPT_TOKENS, [])}
    stops = {decode(tokenizer, [stop_id]): stop_id for stop_id in stop_ids}
    indices = _learnt_indices(conversation, kept)
    for index in indices:
        if index in kept:
            yield kept[index]["prompt"], kept[index]["answer"]
            continue

        message = messages[index]
        thinking = conversation.get("thinking")
        asked = conversation | {"messages": messages[:index], "thinking": thinks(tokenizer, message, thinking)}
        prompt = render(tokenizer, asked)
        prompt_ids = encode(tokenizer, prompt, max_length)
        if len(prompt_ids) >= max_length:  # rendering each turn of a long agent log would take quadratic time
            lost = "".join(all_text(messages[later]) for later in indices if later >= index)
            yield prompt_ids, encode(tokenizer, lost, 0)
            return

        cut_short = index in conversation.get("cut_short", [])
        answer, stop = Turn(tokenizer, asked, prompt, list(stops)).write(message, thinking, cut_short)
        answer_ids = _encode_answer(tokenizer, prompt, prompt_ids, answer, stops, max_length)
        if stop:
            answer_ids.append(stops[stop])
        elif not tokenizer.chat_template and not cut_short:
            answer_ids += _end_of_text(tokenizer, stop_ids)
        yield prompt_ids, answer_ids


def _learnt_indices(conversation: Conversation, kept: Collection[int]) -> list[int]:
    """The answers, but for a greeting before the user has spoken, an empty one, and those that the row flags."""
    messages = conversation["messages"]
    indices = []
    for index in range(_first_user(messages), len(messages)):
        is_answer = messages[index]["role"] == "assistant" and (index in kept or all_text(messages[index]))
        if is_answer and index not in conversation.get("not_learnt", []):
            indices.append(index)
    return indices


def _first_user(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))


def _encode_answer(
    tokenizer: Tokenizer, prompt: str, prompt_ids: list[int], answer: str, stops: Collection[str], max_length: int
) -> list[int]:
    """Encoded alone, an answer can gain a leading space. After its prompt, it can merge with the prompt's end."""
    quotes_a_stop = any(stop and stop in answer for stop in stops)
    ids = encode(tokenizer, prompt + answer, max_length)
    if ids[: len(prompt_ids)] == prompt_ids and not quotes_a_stop:
        return ids[len(prompt_ids) :]
    # The target spelled a quoted stop token out, or it would have stopped there.
    return encode(tokenizer, answer, max_length, add_special_tokens=False, split_special_tokens=quotes_a_stop)


def _text_document(
    tokenizer: Tokenizer, conversation: Conversation, stop_ids: Collection[int], max_length: int
) -> list[int]:
    """Plain text and a stop token. Text that has been through a template has its stop token already."""
    if KEPT_TOKENS in conversation:
        [kept] = conversation[KEPT_TOKENS]
        return kept["prompt"] + kept["answer"]
    text = conversation["text"]
    stop_tokens = tuple(filter(None, (decode(tokenizer, [stop_id]) for stop_id in stop_ids)))
    if text.rstrip().endswith(stop_tokens):
        return _encode_text(tokenizer, text.rstrip(), max_length)
    ids = _encode_text(tokenizer, text, max_length)
    return ids if conversation.get("cut_short") else ids + _end_of_text(tokenizer, stop_ids)


def _encode_text(tokenizer: Tokenizer, text: str, max_length: int = sys.maxsize) -> list[int]:
    """With the tokenizer's BOS token, unless the text starts with that already."""
    return encode(tokenizer, text, max_length, add_special_tokens=not _has_bos(tokenizer, text))


def _has_bos(tokenizer: Tokenizer, text: str) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def _end_of_text(tokenizer: Tokenizer, stop_ids: Collection[int]) -> list[int]:
    return [tokenizer.eos_token_id] if tokenizer.eos_token_id in stop_ids else sorted(stop_ids)[:1]
