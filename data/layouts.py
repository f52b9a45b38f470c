"""One shape for every layout: OpenAI messages, ShareGPT, Alpaca, prompt and completion, prompts alone, plain text.

A field is taken out of its row when it is read. So what was not read is what is left, and the user can be told.
Stored runs know their data by a hash of this shape, the order of its keys included.
"""

import json
from typing import Any

from common.messages import Refusal

Fields = dict[str, Any]
Message = dict[str, Any]  # role and content, and maybe reasoning_content, tool_calls, tool_call_id and name
# {"messages": [...]} or {"text": ...}, and maybe tools, category, thinking and chat_template_kwargs. Two more keys
# list places in messages: cut_short, the answers that ran into a length limit, and not_learnt, those flagged so.
Conversation = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "turns")
_ANSWERS = ("completion", "output", "response", "answer")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_BEFORE_PROMPT = ("context", "contexts", "passage", "document", "documents", "article")
_AFTER_PROMPT = ("instruction", "question", "query", "input", "choices", "options")
_ARGUMENTS = ("arguments", "parameters", "args", "input")  # of a tool call
_WEIGHTS = ("loss", "weight")  # on a message, where 0 or false means that it is not learnt


class FollowUps(dict[str, Any]):
    """A conversation with no answers whose prompts are asked one after another, as Spec-Bench's `turns` are.

    Its keys do not tell it from a logged request that has two user messages in a row.
    """


def to_conversation(row: Any) -> tuple[Conversation, set[str]]:
    """A row in our shape, and the names of its fields that were not read."""
    row = _fields({"prompt": row} if isinstance(row, str) else row, "a row")
    keys = list(row)
    chat = _take(row, *_CHATS)
    turns = _parsed(chat, list, "messages") if chat else _turns_from_columns(row)
    turns = [_fields(turn, "a message") for turn in turns]
    messages = [_message(turn) for turn in turns]

    conversation: Conversation
    if messages:
        came_from_turns = "turns" in keys and "turns" not in row
        is_unanswered = all(message["role"] != "assistant" for message in messages)
        conversation = FollowUps(messages=messages) if came_from_turns and is_unanswered else {"messages": messages}
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(row.pop("system"))})
    elif "text" in row:
        conversation = {"text": _text(row.pop("text"))}
    else:
        raise Refusal(
            f"no conversation in a row with the keys {keys!s:.200}; "
            "say which hold the prompt and the answer, as in --fields=problem,solution"
        )

    options = _parsed(row.pop("chat_template_kwargs", None) or {}, dict, "chat_template_kwargs")
    _add_common_keys(conversation, row, options)
    if messages:
        flagged = _finish_messages(messages[-len(turns) :], turns)
        if chat:
            flagged += _add_logged_answer(messages, row)
        else:
            _add_prompt_columns(messages, row)
        _add_answer_columns(messages[-1], row)
        _add_system_columns(messages, row)
        _add_template_columns(conversation, row, options)
        _add_places(conversation, row, flagged)
    unread = {key for fields in (row, *turns) for key in fields if _is_filled(fields[key])}
    return conversation, unread - {"id"}


def to_message(turn: Any) -> Message:
    """One message, in any of the spellings that a row may have."""
    turn = _fields(turn, "a message")
    message = _message(turn)
    _add_thought(message, turn)
    return message


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class NamedFields:
    """The setting `fields`: the field of a row that holds its prompt, and maybe the one that holds its answer."""

    def __init__(self, setting: str) -> None:
        names = [name.strip() for name in setting.split(",")]
        if len(names) > 2 or not all(names):
            raise Refusal(
                f"fields is {setting!r}: give the prompt's field and then the answer's, if there is one, "
                "such as problem,solution or request.messages,response"
            )
        self.prompt = names[0]
        self.answer = names[1] if len(names) == 2 else None
        self.found_an_answer = False

    def to_conversation(self, row: Any) -> tuple[Conversation, set[str]]:
        """Rewrite the row as a logged request with its response, and read that."""
        row = _fields(row, "a row")
        prompt = _look_up(row, self.prompt)
        if not _is_filled(prompt):
            raise Refusal(f"no prompt under {self.prompt} in a row with the keys {list(row)!s:.200}; check fields")
        answer = _look_up(row, self.answer) if self.answer else None
        self.found_an_answer |= answer is not None

        prompt = _unwrapped(prompt, *_CHATS)
        if isinstance(prompt, dict) and "role" not in prompt:  # a whole request
            request = _fields(prompt, self.prompt)
            prompt = _take(request, *_CHATS, "prompt")
            if prompt is None:
                raise Refusal(f"{self.prompt} is an object with the keys {list(request)!s:.200}; name one in fields")
        else:  # what stands beside the prompt, such as request.tools beside request.messages
            parent, _, own_key = self.prompt.lower().rpartition(".")
            siblings = _look_up(row, parent) if parent else None
            request = _fields(siblings, parent) if isinstance(siblings, dict | str) else {}
            request.pop(own_key, None)

        named = [name.lower() for name in (self.prompt, self.answer) if name]
        used = {*named, *(name.partition(".")[0] for name in named)}
        others = {key: value for key, value in (row | request).items() if key not in used}
        set_aside = {key for key in (*_CHATS, *_ANSWERS) if _is_filled(others.pop(key, None))}
        logged = others | {"messages": _as_turns("user", prompt), "response": _unwrapped(answer, "choices")}
        conversation, unread = to_conversation(logged)
        return conversation, unread | set_aside


def _look_up(row: Fields, name: str) -> Any:
    """The value under a name such as response.choices.0.text, or None."""
    if name.lower() in row:  # a flattened table has the dots in its column names
        return row[name.lower()]
    value: Any = row
    for key in name.lower().split("."):
        value = _from_json(value)
        if isinstance(value, dict):
            value = _fields(value, name).get(key)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _unwrapped(value: Any, *keys: str) -> Any:
    """Parse JSON text of messages, or of an object with one of these keys. Any other text is a text, JSON or not."""
    parsed = _from_json(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if isinstance(first, dict) and first.keys() & {"role", "from", *keys}:
        return parsed
    return value


# ---------------------------------------------------------------------------------------------------------------------
# What a row's other columns add to its conversation


def _turns_from_columns(row: Fields) -> list[Any]:
    """The turns of a row that has its prompt and its answer in columns."""
    instruction = row.get("instruction")
    prompt = _take(row, *_PROMPTS)
    if not prompt:
        return []
    if prompt is instruction:  # Alpaca's layout
        given = _text(row.pop("input", None))
        prompt = f"{_text(prompt)}\n\n{given}" if given else prompt
    history = row.pop("history", None) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise Refusal("history must be an array of [prompt, answer] pairs")
    turns = []
    for asked, answer in [*history, (prompt, _take(row, *_ANSWERS))]:
        turns += _as_turns("user", asked) + _as_turns("assistant", answer)
    return turns


def _add_common_keys(conversation: Conversation, row: Fields, options: Fields) -> None:
    """Those that plain text can have too."""
    if tools := _parsed(row.pop("tools", None) or [], list, "tools"):
        conversation["tools"] = tools
    if "category" in row:
        conversation["category"] = str(row.pop("category"))
    for key in ("enable_thinking", "thinking"):
        for fields in (row, options):
            if isinstance(fields.get(key), bool):
                conversation["thinking"] = fields.pop(key)
    for key in ("cut_short", "not_learnt"):  # in rows that the target wrote
        if places := _parsed(row.pop(key, []), list, key):
            conversation[key] = places


def _finish_messages(messages: list[Message], turns: list[Fields]) -> list[Message]:
    """Read what is left of each message's turn. Returns the answers that are flagged as not to be learnt."""
    flagged = []
    for message, turn in zip(messages, turns, strict=True):
        message["content"] = message["content"] or _text(_take(turn, "refusal", "text"))
        _add_thought(message, turn)
        if _take_zero_weight(turn) and message["role"] == "assistant":
            flagged.append(message)
    return flagged


def _take_zero_weight(turn: Fields) -> bool:
    weights = [turn.pop(key, None) for key in _WEIGHTS]
    return any(weight in (0, "0", "0.0", "false", "False") for weight in weights)


def _add_logged_answer(messages: list[Message], row: Fields) -> list[Message]:
    """A logged request has its answer beside its messages. Returns what of that answer is flagged as not learnt."""
    if messages[-1]["role"] == "assistant":
        return []
    answer = _take(row, "completion", "output", "response")
    match answer:  # a server's whole reply
        case {"choices": [{"message": answer} | {"text": answer} as choice, *_]}:
            row["finish_reason"] = choice.get("finish_reason")
    flagged = []
    for turn in _as_turns("assistant", answer):
        turn = _fields(turn, "a message")
        messages.append(_message(turn))
        if _take_zero_weight(turn):
            flagged.append(messages[-1])
    return flagged


def _add_prompt_columns(messages: list[Message], row: Fields) -> None:
    """Put a passage before the last prompt, and its input or choices after it."""
    prompts = [message for message in messages if message["role"] == "user"]
    if prompts:
        prompt = prompts[-1]["content"]
        before = _take_texts(row, _BEFORE_PROMPT, known=prompt)
        after = _take_texts(row, _AFTER_PROMPT, known=prompt)
        prompts[-1]["content"] = "\n\n".join([*before, prompt, *after])


def _add_answer_columns(last: Message, row: Fields) -> None:
    if last["role"] != "assistant":
        return
    _add_thought(last, row)
    if "tool_calls" not in last and _is_filled(row.get("tool_calls")):
        last["tool_calls"] = _tool_calls(row.pop("tool_calls"))


def _add_system_columns(messages: list[Message], row: Fields) -> None:
    """They go before the system message, if the conversation has one."""
    given = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    texts = _take_texts(row, _SYSTEMS, known="".join(given))
    if texts:
        messages[: len(given)] = [{"role": "system", "content": "\n\n".join(texts + given)}]


def _add_template_columns(conversation: Conversation, row: Fields, options: Fields) -> None:
    for function in _parsed(_take(row, "functions") or [], list, "functions"):
        conversation.setdefault("tools", []).append({"type": "function", "function": function})
    columns = {key: row.pop(key) for key in ("documents", "reasoning_effort") if _is_filled(row.get(key))}
    if columns or options:
        conversation["chat_template_kwargs"] = columns | options


def _add_places(conversation: Conversation, row: Fields, flagged: list[Message]) -> None:
    """Last of all, when no message will move any more."""
    messages = conversation["messages"]
    if row.pop("finish_reason", None) == "length":
        conversation["cut_short"] = [len(messages) - 1]
    if flagged:
        identities = set(map(id, flagged))  # two answers can be equal
        conversation["not_learnt"] = [index for index, message in enumerate(messages) if id(message) in identities]


def _add_thought(message: Message, fields: Fields) -> None:
    """The values "on" and "off" are a switch under the same name, and no thought."""
    if "reasoning_content" in message:
        return
    keys = [key for key in _THOUGHTS if isinstance(fields.get(key), str) and fields[key] not in ("on", "off")]
    if thought := _take(fields, *keys):
        message["reasoning_content"] = thought


def _take_texts(row: Fields, keys: tuple[str, ...], known: str) -> list[str]:
    """These columns as texts, an item a line. One that has no words, or repeats the known text, stays in the row."""
    texts: list[str] = []
    for key in keys:
        if key not in row:
            continue
        items = row[key] if isinstance(row[key], list) else [row[key]]
        text = "\n".join(item if isinstance(item, str) else to_json(item) for item in items)
        if any(map(_has_words, items)) and text not in known and text not in texts:
            texts.append(text)
            del row[key]
    return texts


def _has_words(item: Any) -> bool:
    """Ollama's logs have token ids under context, and sampling numbers under options."""
    if isinstance(item, dict):
        return "text" in item or any(isinstance(value, str) for value in item.values())
    return isinstance(item, str)


# ---------------------------------------------------------------------------------------------------------------------
# One message


def _as_turns(role: str, value: Any) -> list[Any]:
    """A prompt or a completion is a text, a list of texts, or a list of messages."""
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict) else {"role": role, "content": item} for item in items if item is not None]


def _message(turn: Fields) -> Message:
    given_role = str(_take(turn, "role", "from")).strip().lower()
    if given_role not in _ROLES:
        raise Refusal(f"unknown role {given_role!r:.40}; set each message's role to system, user, assistant or tool")
    role = _ROLES[given_role]
    if role != "assistant" and "content" not in turn and "value" not in turn:
        raise Refusal(f"a {given_role} message has no text; put it under the key content")

    content = _take(turn, "content", "value")
    calls = _take(turn, "tool_calls", "function_call")
    if given_role == "function_call":  # ShareGPT keeps a call in the message's text
        calls = content
        content = None
    if role == "tool" and isinstance(content, dict):
        content = to_json(content)
    parts = content if isinstance(content, list) else [content]
    thought_parts = [part for part in parts if _is_thought_part(part)]

    message: Message = {"role": role, "content": _text([part for part in parts if part not in thought_parts])}
    if thought := _take(turn, "reasoning_content", "reasoning") or thought_parts:
        message["reasoning_content"] = _text(thought)
    if calls := _tool_calls(calls or []):
        message["tool_calls"] = calls
    for key in ("tool_call_id", "name"):
        if key in turn:
            message[key] = turn.pop(key)
    return message


def _is_thought_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THOUGHTS


def _tool_calls(value: Any) -> list[Fields]:
    """In OpenAI's shape, but with the arguments as an object."""
    value = _parsed(value, (list, dict), "tool_calls")
    calls = []
    for given in value if isinstance(value, list) else [value]:
        given = _fields(given, "a tool call")
        function = _fields(given.get("function", given), "a tool call's function")
        if not isinstance(function.get("name"), str):
            raise Refusal("a tool call has no name; give it a function with a name and arguments")
        arguments = _parsed(_take(function, *_ARGUMENTS) or {}, dict, "a tool call's arguments")
        call = {"id": given["id"]} if "id" in given else {}
        calls.append(call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _text(content: Any) -> str:
    """Of a string, a number, bytes, or a list of parts."""
    if content is None:
        return ""
    if isinstance(content, bytes):
        return content.decode()
    if isinstance(content, list):
        return "".join(_text(_text_of_part(part)) for part in content)
    if isinstance(content, dict):
        raise Refusal(f"only text can be read, not {content!r:.60}; remove it or turn it into a string")
    return str(content)


def _text_of_part(part: Any) -> Any:
    if isinstance(part, dict):
        for key in ("text", "value", "thinking", "refusal"):
            if key in part:
                return part[key]
    return part


# ---------------------------------------------------------------------------------------------------------------------
# Fields


def _from_json(value: Any) -> Any:
    """Nested values are often stored as JSON text, and some are encoded twice. None for text that is not JSON."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except ValueError:
        return None
    return value


def _parsed(value: Any, kind: type | tuple[type, ...], name: str) -> Any:
    """The value as this kind, parsed if it is JSON text. `name` is what a refusal calls it."""
    parsed = _from_json(value)
    if not isinstance(parsed, kind):
        raise Refusal(f"{name} must be a JSON {'object' if kind is dict else 'array'}, not {value!r:.60}")
    return parsed


def _fields(value: Any, name: str) -> Fields:
    """A copy of an object's fields, with lower-case keys, and without nulls."""
    return {key.strip().lower(): field for key, field in _parsed(value, dict, name).items() if field is not None}


def _take(fields: Fields, *keys: str) -> Any:
    """Remove and return the first of these fields that is filled."""
    for key in keys:
        if _is_filled(fields.get(key)):
            return fields.pop(key)
    return None


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [])
