"""One shape for every layout: OpenAI messages, ShareGPT, Alpaca, prompt and completion, prompts alone, plain text.

A field is taken out of its row when it is read. So what was not read is what is left, and the user can be told.
"""

import itertools
import json
from typing import Any

from common.messages import Refusal

Fields = dict[str, Any]
Message = dict[str, Any]
# {"messages": [...]} or {"text": ...}, and maybe tools, category, thinking, chat_template_kwargs and cut_short,
# which lists the messages that ran into a length limit.
Conversation = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_PROMPTS = ("prompt", "instruction", "question", "turns")
_ANSWERS = ("completion", "output", "response", "answer")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_BEFORE_PROMPT = ("context", "contexts", "passage", "document", "documents", "article")
_AFTER_PROMPT = ("instruction", "question", "query", "input", "choices", "options")


def to_conversation(row: Any, first_release: bool = False, fields: str | None = None) -> tuple[Conversation, set[str]]:
    """A row in our shape, and the names of its fields that were not read.

    With first_release, only what release 0.1 read: the hashes that it stored can be checked in no other way.
    """
    if fields:
        paths = [path.split(".") for path in fields.lower().split(",")]
        values = []
        for path in paths:
            value = row
            for key in path:
                value = _fields(value, key).get(key)
            values.append(value)
        row = dict(zip(("prompt", "completion"), values, strict=False))
    row = _fields({"prompt": row} if isinstance(row, str) else row, "a row")
    keys, chat = list(row), _take(row, "messages", "conversations", "conversation")
    turns = [_fields(turn, "a message") for turn in (_parsed(chat, list, "messages") if chat else _pairs(row))]
    if messages := [_message(turn, first_release) for turn in turns]:
        conversation: Conversation = {"messages": messages}
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(row.pop("system"))})
    elif "text" in row:
        conversation = {"text": _text(row.pop("text"))}
    else:
        raise Refusal(
            f"no conversation in a row with the keys {keys!s:.200}; "
            "fill one of messages, conversations, instruction, prompt, question, turns or text"
        )
    if tools := _parsed(row.pop("tools", None) or [], list, "tools"):
        conversation["tools"] = tools
    if "category" in row:
        conversation["category"] = str(row.pop("category"))
    options = _parsed(row.pop("chat_template_kwargs", None) or {}, dict, "chat_template_kwargs")
    for key, holder in itertools.product(("enable_thinking", "thinking"), (row, options)):
        if isinstance(holder.get(key), bool):
            conversation["thinking"] = holder.pop(key)
    if cut_short := _parsed(row.pop("cut_short", []), list, "cut_short"):
        conversation["cut_short"] = cut_short
    if messages and not first_release:
        _add_turns(conversation, row, turns, bool(chat))
        _add_setting(conversation, row, options)
    return conversation, {key for fields in (row, *turns) for key in fields if _holds(fields[key])} - {"id"}


def _pairs(row: Fields) -> list[Any]:
    """The turns of a row that has its prompt and its answer in columns."""
    instruction = row.get("instruction")
    if not (prompt := _take(row, *_PROMPTS)):
        return []
    if prompt is instruction and (given := _text(row.pop("input", None))):
        prompt = f"{_text(prompt)}\n\n{given}"
    history = row.pop("history", None) or []  # Alpaca's earlier turns
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be an array of [prompt, answer] pairs")
    pairs = [*history, (prompt, _take(row, *_ANSWERS))]
    return [turn for asked, answer in pairs for turn in _turns("user", asked) + _turns("assistant", answer)]


def _add_turns(conversation: Conversation, row: Fields, turns: list[Fields], is_chat: bool) -> None:
    """What other columns hold of the last prompt and its answer."""
    messages = conversation["messages"]
    for message, turn in zip(reversed(messages), reversed(turns), strict=False):
        message["content"] = message["content"] or _text(_take(turn, "refusal", "text"))
        _add_thought(message, turn)
    if is_chat and messages[-1]["role"] != "assistant":  # a logged request, with its answer beside it
        messages += [_message(_fields(turn, "a message")) for turn in _turns("assistant", _logged_answer(row))]
    if not is_chat and (asked := [message for message in messages if message["role"] == "user"]):
        before, after = (_columns(row, keys, asked[-1]["content"]) for keys in (_BEFORE_PROMPT, _AFTER_PROMPT))
        asked[-1]["content"] = "\n\n".join([*before, asked[-1]["content"], *after])
    if messages[-1]["role"] == "assistant":
        _add_thought(messages[-1], row)
        if "tool_calls" not in messages[-1] and (calls := _take(row, "tool_calls")):
            messages[-1]["tool_calls"] = _tool_calls(calls)


def _add_thought(message: Message, fields: Fields) -> None:
    keys = [key for key in _THOUGHTS if isinstance(fields.get(key), str) and fields[key] not in ("on", "off")]
    if "reasoning_content" not in message and (thought := _take(fields, *keys)):
        message["reasoning_content"] = thought


def _logged_answer(row: Fields) -> Any:
    match _take(row, "completion", "output", "response"):
        case {"choices": [{"message": message} as choice, *_]}:  # a server's whole reply
            row["finish_reason"] = choice.get("finish_reason")
            return message
        case answer:
            return answer


def _add_setting(conversation: Conversation, row: Fields, options: Fields) -> None:
    """What other columns hold of the system prompt, the tools and the template's options."""
    messages = conversation["messages"]
    given = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    if system := _columns(row, _SYSTEMS, "".join(given)):
        messages[: len(given)] = [{"role": "system", "content": "\n\n".join(system + given)}]
    if functions := _parsed(_take(row, "functions") or [], list, "functions"):
        conversation.setdefault("tools", []).extend({"type": "function", "function": each} for each in functions)
    if options := {key: row.pop(key) for key in ("documents", "reasoning_effort") if _holds(row.get(key))} | options:
        conversation["chat_template_kwargs"] = options
    if row.pop("finish_reason", None) == "length":
        conversation["cut_short"] = [len(messages) - 1]


def _columns(row: Fields, keys: tuple[str, ...], known: str) -> list[str]:
    """These columns as texts, an item a line. One that has no words, or repeats the known text, stays in the row."""
    texts: list[str] = []
    for key in filter(row.__contains__, keys):
        items = row[key] if isinstance(row[key], list) else [row[key]]
        text = "\n".join(item if isinstance(item, str) else to_json(item) for item in items)
        if any(map(_has_words, items)) and text not in known and text not in texts:
            texts.append(text)
            del row[key]
    return texts


def _has_words(item: Any) -> bool:
    """Ollama's logs have token ids under context, and sampling numbers under options."""
    values = item.values() if isinstance(item, dict) else [item]
    return any(isinstance(value, str) for value in values) or (isinstance(item, dict) and "text" in item)


def _turns(role: str, value: Any) -> list[Any]:
    """A prompt or a completion is a text, a list of texts, or a list of messages."""
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) else {"role": role, "content": item} for item in items if item is not None]


def _message(turn: Fields, first_release: bool = False) -> Message:
    role = str(_take(turn, "role", "from")).strip().lower()
    if role not in _ROLES:
        raise Refusal(f"unknown role {role!r:.40}; set each message's role to system, user, assistant or tool")
    if not {"content", "value"} & turn.keys() and _ROLES[role] != "assistant":
        raise Refusal(f"a {role} message has no text; put it under the key content")
    content, calls = _take(turn, "content", "value"), _take(turn, "tool_calls", "function_call")
    if role == "function_call":  # ShareGPT keeps a call in the message's text
        content, calls = None, content
    if _ROLES[role] == "tool" and isinstance(content, dict):
        content = to_json(content)
    parts = content if isinstance(content, list) else [content]
    thoughts = [
        part for part in parts if isinstance(part, dict) and part.get("type") in _THOUGHTS and not first_release
    ]
    message: Message = {"role": _ROLES[role], "content": _text([part for part in parts if part not in thoughts])}
    if reasoning := _take(turn, "reasoning_content", "reasoning") or thoughts:
        message["reasoning_content"] = _text(reasoning)
    if calls := _tool_calls(calls or [], first_release):
        message["tool_calls"] = calls
    return message | {key: turn.pop(key) for key in ("tool_call_id", "name") if key in turn}


def _tool_calls(value: Any, first_release: bool = False) -> list[Fields]:
    calls, value = [], _parsed(value, (list, dict), "tool_calls")
    for given in value if isinstance(value, list) else [value]:
        call = _fields(given, "a tool call")
        function = _fields(call.get("function", call), "a tool call's function")
        if not isinstance(name := function.get("name"), str):
            raise Refusal("a tool call has no name; give it a function with a name and arguments")
        arguments = _take(function, "arguments", *() if first_release else ("parameters", "args", "input")) or {}
        function = {"name": name, "arguments": _parsed(arguments, dict, "a tool call's arguments")}
        calls.append(({"id": call["id"]} if "id" in call else {}) | {"type": "function", "function": function})
    return calls


def _text(content: Any) -> str:
    if isinstance(content, list):
        keys = ("text", "value", "thinking", "refusal")  # where a part has its text
        return "".join(
            _text(next((part[key] for key in keys if key in part), part) if isinstance(part, dict) else part)
            for part in content
        )
    if isinstance(content, dict):
        raise Refusal(f"only text can be read, not {content!r:.60}; remove it or turn it into a string")
    return "" if content is None else content.decode() if isinstance(content, bytes) else str(content)


def _parsed(value: Any, kind: type | tuple[type, ...], name: str) -> Any:
    """Nested values are often stored as a string of JSON, and some are encoded twice."""
    parsed = value
    try:
        while isinstance(parsed, str):
            parsed = json.loads(parsed)
    except json.JSONDecodeError:
        parsed = None
    if not isinstance(parsed, kind):
        raise Refusal(f"{name} must be a JSON {'object' if kind is dict else 'array'}, not {value!r:.60}")
    return parsed


def _fields(value: Any, name: str) -> Fields:
    """An object's fields, with lower-case keys, and without nulls."""
    return {key.strip().lower(): field for key, field in _parsed(value, dict, name).items() if field is not None}


def _take(fields: Fields, *keys: str) -> Any:
    """Remove and return the first of these fields that holds something."""
    return next((fields.pop(key) for key in keys if _holds(fields.get(key))), None)


def _holds(value: Any) -> bool:
    return value not in (None, "", [])


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
