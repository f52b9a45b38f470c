"""The target's chat template: a conversation in, the text that a server would give the target out.

Templates differ in what they want to be given and in how they mark thinking. There is no table of families here.
A template is shown a few made-up messages with marks for texts, and its `Style` is read off what it prints.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from data.layouts import Conversation, Message

MARK = "\0"  # stands in for a text, to show where the template puts that text
_THOUGHT_MARK = "\1"
_PROMPT_MARK = "\2"
_MARKED_PROMPT = {"role": "user", "content": _PROMPT_MARK}
ANY_PROMPT = {"role": "user", "content": "?"}
ANY_CALL: dict[str, Any] = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "any_tool", "arguments": {"key": "value"}},
}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")  # such as <|channel|> or [THINK]
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")  # the group is the format, in its quotes
_DAY: ContextVar[datetime | None] = ContextVar("day", default=None)  # that templates are told; None is today


@dataclass(frozen=True)
class Style:
    """A target that thinks writes: thought_start, its thought, thought_end, text_start, its text, text_end.

    For gpt-oss these are "<|channel|>analysis<|message|>", "<|end|><|start|>assistant",
    "<|channel|>final<|message|>" and "<|return|>".
    The defaults stand in where a template shows no thinking.
    """

    wants_parts: bool = False  # content as a list of parts, as the templates of some vision models do
    wants_json_arguments: bool = False  # a call's arguments as JSON text, as DeepSeek's do
    wants_null_content: bool = False  # None and not "" beside a call, as DeepSeek-R1's does
    shows_thoughts: bool = False
    thought_start: str = "<think>\n"
    thought_end: str = "\n</think>\n\n"
    text_start: str = ""
    text_end: str = ""  # the first tag after a text, which is mostly the stop token
    call_start: str = ""  # what stands before a tool's name
    prompt_start: str = ""  # the last tag before the user's words
    prompt_ends: tuple[str, ...] = ()  # what follows the user's words in a prompt, with thinking off and on
    adds_bos: bool = False
    has_thinking_switch: bool = False  # whether a prompt with thinking on differs from one with thinking off

    def opens_thought(self, prompt: str) -> bool:
        """Whether the prompt has begun a thought for the target."""
        return prompt.rstrip().endswith(self.thought_start.strip())

    def is_in_own_form(self, content: str) -> bool:
        """Whether content still has the template's own markers, as it does from a server that parses nothing."""
        if "</think>" not in self.thought_end and content.lstrip().startswith(self.thought_start.strip()):
            return True
        marker = _TAG.match(self.text_start)
        if marker and content.startswith(marker.group()):
            return True
        if self.text_start.strip() and content.startswith(" to="):  # the header of a call, which addresses a tool
            return True
        return bool(self.text_start) and content.startswith(self.text_start)


def render(tokenizer: Tokenizer, conversation: Conversation, answer: Message | None = None) -> str:
    """The prompt for the conversation's next answer, or the conversation finished by this answer."""
    if answer is None and (prompt := templated_prompt(tokenizer, conversation)):
        return prompt
    style = style_of(tokenizer)
    try:
        return _apply(tokenizer, style, conversation, answer)
    except Refusal:  # gpt-oss's template refuses an earlier answer that still has its channel markers
        history = [split_thought(style, message) for message in conversation["messages"]]
        if history == conversation["messages"]:
            raise
        return _apply(tokenizer, style, conversation | {"messages": history}, answer)


@contextmanager
def on_a_fixed_day() -> Iterator[None]:
    """Some templates print the date, as Llama 3.2's and gpt-oss's do. A run's tokens must not change at midnight."""
    before = _DAY.set(datetime(2026, 1, 15))
    try:
        yield
    finally:
        _DAY.reset(before)


def template_options(conversation: Conversation) -> dict[str, Any]:
    """The variables that the template gets besides the messages. The switch for thinking goes by two names."""
    thinking = conversation.get("thinking", False)
    return {"enable_thinking": thinking, "thinking": thinking} | conversation.get("chat_template_kwargs", {})


def templated_prompt(tokenizer: Tokenizer, conversation: Conversation) -> str | None:
    """The conversation's only message, if that has been through this template already, as in a log of /completions.

    A live prompt never has, whatever it quotes.
    """
    messages = conversation["messages"]
    if conversation.get("is_live") or len(messages) != 1:
        return None
    style = style_of(tokenizer)
    prompt = messages[0]["content"]
    if not (style.prompt_start in prompt and prompt.endswith(style.prompt_ends)):
        return None
    return tokenizer.bos_token + prompt.removeprefix(tokenizer.bos_token) if style.adds_bos else prompt


def split_thought(style: Style, message: Message, prompt: str = "") -> Message:
    """Move the thought out of an answer's content, and drop the markers. The answer may be cut inside its thought."""
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    content = message["content"].removesuffix(style.text_end)
    if not (style.opens_thought(prompt) or content.startswith(style.thought_start)):
        return message | {"content": content.removeprefix(style.text_start)}
    thought, ended, text = content.removeprefix(style.thought_start).partition(style.thought_end)
    if not ended and "think>" in thought:  # spaced in another way: templates that use these tags split there themselves
        return message
    message = message | {"content": text.removeprefix(style.text_start)}
    return message | {"reasoning_content": thought} if thought else message


def without_tags(text: str) -> str:
    return _TAG.sub("", text)


def is_shown_whole(tokenizer: Tokenizer, conversation: Conversation) -> bool:
    """Whether the template has a place for the system prompt, the tools and the documents. Many ignore some."""
    additions: list[Conversation] = []
    if "messages" in conversation and conversation["messages"][0]["role"] == "system":
        additions.append({"messages": [{"role": "system", "content": MARK}, ANY_PROMPT]})
    if "tools" in conversation:
        additions.append({"tools": conversation["tools"]})
    if documents := conversation.get("chat_template_kwargs", {}).get("documents"):
        additions.append({"chat_template_kwargs": {"documents": documents}})
    bare = {"messages": [ANY_PROMPT]}
    with suppress(Refusal):
        return all(render(tokenizer, bare | addition) != render(tokenizer, bare) for addition in additions)
    return True


def with_json_arguments(message: Message) -> Message:
    """The arguments of its calls as JSON text, which is how OpenAI's API has them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _apply(tokenizer: Tokenizer, style: Style, conversation: Conversation, answer: Message | None = None) -> str:
    messages = conversation["messages"] + ([answer] if answer else [])
    if not tokenizer.chat_template:
        return _as_plain_text(messages)
    tools = conversation.get("tools") or None
    try:
        text = tokenizer.apply_chat_template(
            [_as_wanted(style, message) for message in messages],
            tools=tools,
            add_generation_prompt=answer is None,
            tokenize=False,
            chat_template=_template(tokenizer, tools),  # and a row's options cannot bring one of their own
            **template_options(conversation),
        )
    except Exception as error:  # a template is a program, and fails in any of a program's ways
        raise Refusal(f"the target's chat template refuses these messages: {str(error)!r:.200}") from None
    return str(text)


def _template(tokenizer: Tokenizer, tools: list[dict] | None) -> str:
    """The tokenizer's own. On a fixed day, that day's date stands in place of each call for today's."""
    template = tokenizer.get_chat_template(tools=tools)
    day = _DAY.get()
    return _ASKS_THE_DATE.sub(lambda call: day.strftime(call[1]), template) if day else template


def _as_plain_text(messages: list[Message]) -> str:
    """For a base model, whose answer runs straight on from its prompt."""
    pieces = []
    for index, message in enumerate(messages):
        if index and message["role"] != "assistant":
            pieces.append("\n\n")
        pieces.append(message["content"])
    return "".join(pieces)


def _as_wanted(style: Style, message: Message) -> Message:
    if thought := message.get("reasoning_content"):  # templates look for it under three names
        message = message | {"reasoning": thought, "thinking": thought}
    if style.wants_json_arguments:
        message = with_json_arguments(message)
    if style.wants_null_content and message.get("tool_calls") and not message["content"]:
        message = message | {"content": None}
    if style.wants_parts:
        message = message | {"content": [{"type": "text", "text": message["content"] or ""}]}
    return message


# ---------------------------------------------------------------------------------------------------------------------
# Reading a template's style off what it prints


def style_of(tokenizer: Tokenizer) -> Style:
    return _read_style(tokenizer, str(tokenizer.chat_template))


@functools.lru_cache(maxsize=8)
def _read_style(tokenizer: Tokenizer, template: str) -> Style:
    """`template` is there for the cache, as a tokenizer can be given another."""
    style = Style()
    if tokenizer.chat_template:
        with on_a_fixed_day():
            for read_more in (_read_wants, _read_prompt_markers, _read_thought_markers, _read_text_markers, _read_call):
                style = read_more(tokenizer, style)
    return style


def _print(tokenizer: Tokenizer, style: Style, answer: Message | None = None, thinking: bool = True) -> str:
    """What the template prints for a made-up prompt and this answer, or nothing if it refuses them."""
    if answer is not None:
        answer = {"role": "assistant", "content": ""} | answer
    with suppress(Refusal):
        return _apply(tokenizer, style, {"messages": [_MARKED_PROMPT], "thinking": thinking}, answer)
    return ""


def _read_wants(tokenizer: Tokenizer, style: Style) -> Style:
    with_parts = replace(style, wants_parts=True)
    text = {"content": MARK}
    if MARK not in _print(tokenizer, style, text) and MARK in _print(tokenizer, with_parts, text):
        style = with_parts

    python_dict = str(ANY_CALL["function"]["arguments"])  # what a template that expects text prints of an object
    for wants_null, wants_json in itertools.product((False, True), repeat=2):
        candidate = replace(style, wants_null_content=wants_null, wants_json_arguments=wants_json)
        printed = _print(tokenizer, candidate, {"tool_calls": [ANY_CALL]})
        if ANY_CALL["function"]["name"] in printed and python_dict not in printed:
            return candidate
    return style


def _read_prompt_markers(tokenizer: Tokenizer, style: Style) -> Style:
    prompts = [_print(tokenizer, style, thinking=thinking) for thinking in (False, True)]
    ends = [prompt.partition(_PROMPT_MARK)[2] for prompt in prompts]
    adds_bos = bool(tokenizer.bos_token) and prompts[0].startswith(tokenizer.bos_token)
    opening = prompts[0].partition(_PROMPT_MARK)[0].removeprefix(tokenizer.bos_token or "")
    tags = _TAG.findall(opening)
    return replace(
        style,
        prompt_start=tags[-1] if tags else "",
        prompt_ends=tuple(end for end in ends if _TAG.search(end)),
        adds_bos=adds_bos,
        has_thinking_switch=prompts[0] != prompts[1],
    )


def _read_thought_markers(tokenizer: Tokenizer, style: Style) -> Style:
    """Compare an answer that has a thought with the same answer without one."""
    prompt = _print(tokenizer, style)
    answer: Message
    for answer in ({"content": MARK}, {"tool_calls": [ANY_CALL]}):  # some show a thought only before a call
        with_thought = _print(tokenizer, style, answer | {"reasoning_content": _THOUGHT_MARK})
        if with_thought.startswith(prompt) and _THOUGHT_MARK in with_thought:
            break
    else:
        if "<channel|>" in str(tokenizer.chat_template):  # early templates of Gemma 4 remove thoughts, and show none
            return replace(style, shows_thoughts=True, thought_start="<|channel>thought\n", thought_end="\n<channel|>")
        return style
    start, _, after_thought = with_thought.removeprefix(prompt).partition(_THOUGHT_MARK)

    plain = _print(tokenizer, style, answer)
    plain_answer = plain.removeprefix(prompt)
    if plain.startswith(prompt) and "</think>" not in plain_answer and after_thought.endswith(plain_answer):
        end = after_thought.removesuffix(plain_answer)
    elif MARK in after_thought:
        end = after_thought.partition(MARK)[0]
    else:
        return style

    tags = list(_TAG.finditer(prompt))
    if tags and not start.strip():  # the prompt has begun the thought, with its last tag
        start = prompt[tags[-1].start() :] + start
    if not (start.strip() and end):
        return style
    return replace(style, shows_thoughts=True, thought_start=start, thought_end=end)


def _read_text_markers(tokenizer: Tokenizer, style: Style) -> Style:
    prompt = _print(tokenizer, style)
    before_text, _, after_text = _print(tokenizer, style, {"content": MARK}).partition(MARK)
    if end := _TAG.match(after_text):
        style = replace(style, text_end=end.group())
    start = before_text.removeprefix(prompt)
    if before_text.startswith(prompt) and "</think>" not in start:  # an empty thought is no marker of the text
        style = replace(style, text_start=start)
    return style


def _read_call(tokenizer: Tokenizer, style: Style) -> Style:
    """A call starts where the text_start of a text would."""
    opening = _print(tokenizer, style, {"content": MARK}).partition(MARK)[0].removesuffix(style.text_start)
    before_name, name, _ = _print(tokenizer, style, {"tool_calls": [ANY_CALL]}).partition(ANY_CALL["function"]["name"])
    start = before_name.removeprefix(opening).strip()
    is_found = name and before_name.startswith(opening) and start not in style.text_start
    return replace(style, call_start=start) if is_found else style
