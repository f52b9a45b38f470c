"""Every chat template that TRL ships, on every shape of chat. transformers and TRL's parsers are the oracles."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest
from test_render import served
from tiny import byte_tokenizer

from common.messages import Refusal
from data.render import encode_documents, parse_answer

trl_templates = pytest.importorskip("trl.chat_template_utils")
TEMPLATES = sorted((Path(trl_templates.__file__).parent / "chat_templates").glob("*.jinja"))

# By the start of a template's name: the tokens that end a text and a call. Any other ends on <|im_end|> or its EOS.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
}

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "High water", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tides", "arguments": {"port": "Leith"}}}
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "call00001", "name": "tides"}


def user(number=1):
    return {"role": "user", "content": f"PROMPT {number}"}


def answer(text="", thought=None, call=False):
    message = {"role": "assistant", "content": text}
    return message | ({"reasoning_content": thought} if thought else {}) | ({"tool_calls": [CALL]} if call else {})


SHAPES = {
    "several turns": [user(), answer("First."), user(2), answer("Second.")],
    "thinking at times": [user(), answer("First.", "Hmm."), user(2), answer("Second."), user(3), answer("Z", "Aha.")],
    "a call, its result and an answer": [user(), answer(call=True), RESULT, answer("Noon."), user(2), answer("Bye.")],
    "text beside a call": [user(), answer("Checking.", call=True), RESULT, answer("Noon.")],
    "thinking around a call": [user(), answer("", "Hmm.", call=True), RESULT, answer("Noon.", "Aha.")],
    "thinking, text and a call": [user(), answer("Checking.", "Hmm.", call=True)],
}  # fmt: skip


@pytest.fixture(scope="module")
def shared_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    tokenizer.add_tokens([token for tokens in STOPS.values() for token in tokens], special_tokens=True)
    return tokenizer


@pytest.fixture(params=TEMPLATES, ids=lambda file: file.stem)
def family(request, shared_tokenizer):
    tokenizer = shared_tokenizer
    tokenizer.chat_template = request.param.read_text("utf-8")
    tokenizer.response_template = None
    stops = next((STOPS[start] for start in STOPS if request.param.stem.startswith(start)), ["<|im_end|>"])
    return tokenizer, stops + ["<eos>"]


def by_transformers(tokenizer, messages, tools, thinking, finished=False):
    """The text, with the messages in the first spelling that shows their words. None if there is none."""
    plain = [m | dict.fromkeys(("reasoning", "thinking"), m["reasoning_content"]) if "reasoning_content" in m else m
             for m in messages]  # fmt: skip
    call = CALL | {"function": {"name": "tides", "arguments": json.dumps(CALL["function"]["arguments"])}}
    as_json = [m | {"tool_calls": [call]} if "tool_calls" in m else m for m in plain]
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
    options = dict(tools=tools, tokenize=False, enable_thinking=thinking, thinking=thinking)
    with_nulls = [[m | {"content": m["content"] or None} for m in spelling] for spelling in (plain, as_json)]
    texts = []
    for spelling in (plain, as_json, *with_nulls, as_parts):
        with suppress(Exception):
            texts.append(tokenizer.apply_chat_template(spelling, add_generation_prompt=not finished, **options))
        if texts and "PROMPT 1" in texts[-1] and ("Leith" in texts[-1] or "Leith" not in str(messages)):
            return texts[-1]
    return next((text for text in texts if "PROMPT 1" in text), None)


def as_text(tokenizer, documents):
    return [(tokenizer.decode(prompt), tokenizer.decode(written)) for prompt, written in served(documents)]


def words_of(message):
    words = [message.get("reasoning_content"), message["content"], "Leith" if "tool_calls" in message else None]
    return [word for word in words if word]


def check_answer(tokenizer, stops, messages, tools, prompt, written):
    """Of the last message."""
    *history, message = messages
    thinks = "reasoning_content" in message
    assert prompt == by_transformers(tokenizer, history, tools, thinks)
    assert all(written.count(word) == 1 for word in words_of(message))
    assert not re.search("PROMPT|RESULT", written)
    assert written.endswith(tuple(stops)) and sum(map(written.count, stops)) == 1
    if stops[1] in ("<|observation|>", "<|call|>"):
        assert written.endswith(stops["tool_calls" in message])

    turn = prompt.rpartition("PROMPT")[2].rpartition("RESULT")[2] + written
    for opening, closing in (("<think>", "</think>"), ("<|channel>", "<channel|>")):
        after_the_thought = turn.rpartition(closing)[2]
        assert opening not in after_the_thought and message["content"] in after_the_thought
    finished = by_transformers(tokenizer, messages, tools, thinks, finished=True) or ""
    if finished.startswith(prompt) and all(word in finished[len(prompt) :] for word in words_of(message)):
        assert (finished + written[written.rfind("<") :]).startswith(prompt + written)


def test_each_answer_is_learnt_whole_after_the_prompt_that_it_was_served(family):
    tokenizer, stops = family
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    for shape, messages in SHAPES.items():
        tools = TOOLS if "call" in shape else None
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            turns = served(encode_documents(tokenizer, {"messages": messages, "tools": tools}, stop_ids))
        except Refusal:
            assert tools, shape
            call_alone = by_transformers(tokenizer, [user(), answer(None, call=True)], tools, False, finished=True)
            histories = [by_transformers(tokenizer, messages[:place], tools, False) for place in places]
            assert "Leith" not in (call_alone or "") or None in histories, shape
            continue

        for place, (prompt_ids, answer_ids) in zip(places, turns, strict=True):
            message, prompt, written = messages[place], tokenizer.decode(prompt_ids), tokenizer.decode(answer_ids)
            check_answer(tokenizer, stops, messages[: place + 1], tools, prompt, written)
            if place == 1:
                check_templated_text(tokenizer, stop_ids, message, tools, prompt, written)
                check_as_history(tokenizer, stop_ids, message, tools, prompt_ids, answer_ids)


def check_templated_text(tokenizer, stop_ids, message, tools, prompt, written):
    """An answer that still has its markers, after a prompt that may have them too, is learnt as it stands."""
    row = {"tools": tools, "thinking": "reasoning_content" in message}
    logs = [[user(), answer(written)], [{"role": "user", "content": prompt}, answer(written)]]
    without_stop = written[: written.rfind("<")]
    if not tools:
        logs.append([user(), answer(without_stop)])
    else:
        documents = encode_documents(tokenizer, row | {"messages": [user(), answer(without_stop)]}, stop_ids)
        assert documents[0][0][-1] == tokenizer.encode(written)[-1]
    for messages in logs:
        assert as_text(tokenizer, encode_documents(tokenizer, row | {"messages": messages}, stop_ids)) == [
            (prompt, written)
        ]
    [(ids, _)] = encode_documents(tokenizer, {"text": f"{prompt}{written}\n"}, stop_ids)
    assert tokenizer.decode(ids) == prompt + written


def check_as_history(tokenizer, stop_ids, message, tools, prompt_ids, answer_ids):
    """The target's own output goes back into its template, with TRL's response parser, if it has one, and without."""
    for has_parser in (False, True):
        if has_parser:
            with suppress(ValueError):
                trl_templates.add_response_schema(tokenizer)
        parsed = parse_answer(tokenizer, prompt_ids, answer_ids, stop_ids)
        assert by_transformers(tokenizer, [user(), parsed, user(2)], tools, False)
        if not tools:
            assert [word.strip() for word in words_of(parsed)] == words_of(message)
        elif tokenizer.response_template:
            with suppress(ValueError):  # the parser's own failure
                calls = tokenizer.parse_response(answer_ids, prefix=prompt_ids).get("tool_calls", [])
                assert [call["function"] for call in parsed.get("tool_calls", [])] == [c["function"] for c in calls]
    tokenizer.response_template = None
