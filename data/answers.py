"""For an answer that is given as a message: the text that the target would have written after its prompt.

Mostly that is what the template adds to the prompt when it finishes the turn. But a template is made for history. It
may leave out the thought, or the text beside a call, or open a finished turn otherwise than a new one. The answer is
then put together from its parts, each in the template's own form. Nothing of it is dropped in silence.
"""

import json
import os
import re
from contextlib import suppress

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from data.layouts import Conversation, Message
from data.template import ANY_CALL, ANY_PROMPT, MARK, render, style_of, templated_prompt


def thinks(tokenizer: Tokenizer, message: Message, thinking: bool | None) -> bool:
    """Whether this answer was written with thinking on. `thinking` is what its row says, if it does."""
    if thinking or message.get("reasoning_content") or _has_inline_thought(message["content"], thinking):
        return True
    style = style_of(tokenizer)
    return thinking is None and style.shows_thoughts and message["content"].lstrip().startswith(style.thought_start)


def all_text(message: Message) -> str:
    """The thought, the text and the calls, in no template's form."""
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, default=str) if message.get("tool_calls") else ""
    return (message.get("reasoning_content") or "") + message["content"] + calls


class Turn:
    """The place of one answer: `asked` is the conversation before it, and `prompt` is `asked` as text."""

    def __init__(self, tokenizer: Tokenizer, asked: Conversation, prompt: str, stop_tokens: list[str]) -> None:
        self.tokenizer = tokenizer
        self.style = style_of(tokenizer)
        self.asked = asked
        self.prompt = prompt
        self.in_thought = self.style.opens_thought(prompt)
        any_stop = "|".join(re.escape(token) for token in stop_tokens if token)
        self.stop_pattern = re.compile(any_stop or "(?!)")  # the second matches nothing
        if templated_prompt(tokenizer, asked):  # no answer can be rendered after such a prompt, so another stands in
            self.asked = asked | {"messages": [ANY_PROMPT], "thinking": asked["thinking"] or self.in_thought}
            self.prompt = render(tokenizer, self.asked)

    def write(self, message: Message, thinking: bool | None, cut_short: bool) -> tuple[str, str | None]:
        """The answer's text, and the stop token that follows it, if there is one.

        `thinking` is what the row says, if it does. A row that is `cut_short` ran into a length limit.
        """
        content = message["content"]
        if all_text(message) == content:
            stops = list(self.stop_pattern.finditer(content))
            if len(stops) == 1 and content.rstrip().endswith(stops[0].group()):  # a log of the target's very text
                return self._without_prompts_part(content[: stops[0].start()]), stops[0].group()
            if cut_short and self.in_thought:  # the thought may not have ended, and must not be given an end
                return self._without_prompts_part(content), None

        if cut_short and not message.get("tool_calls"):  # write it whole with a mark at its end, and cut there
            last = "content" if content else "reasoning_content"
            text, _ = self._whole(message | {last: message[last] + MARK}, thinking)
            return text.rpartition(MARK)[0], None

        if not self.stop_pattern.fullmatch(self.style.text_end):  # the template will put this tag there again
            message = message | {"content": content.removesuffix(self.style.text_end)}
        text, stop = self._with_stop(message, thinking)
        has_unparsed_call = self.style.call_start and self.style.call_start in content
        if has_unparsed_call:  # some targets end a call on another stop token than a text
            _, stop = self._with_stop({"role": "assistant", "content": "", "tool_calls": [ANY_CALL]}, thinking)
        return text, stop

    def _with_stop(self, message: Message, thinking: bool | None) -> tuple[str, str | None]:
        """The stop token comes from the end of this turn, or else the start of the next, or else it is EOS."""
        text, stop = self._whole(message, thinking)
        if stop or not self.tokenizer.chat_template:
            return text, stop
        gap, stop = self._stop_in_next_turn(message)
        if stop is None and self.stop_pattern.fullmatch(self.tokenizer.eos_token or ""):
            # Some templates forget to end a turn, or end it as history does (gpt-oss's <|end|> for its <|return|>).
            return text.removesuffix(self.style.text_end), self.tokenizer.eos_token
        return text + gap, stop

    def _whole(self, message: Message, thinking: bool | None) -> tuple[str, str | None]:
        """All of the message as text, and the stop token that the template puts after it."""
        content = message["content"]
        has_thought_apart = bool(message.get("reasoning_content"))
        starts_in_a_thought = self.in_thought or content.startswith("<think>")
        if not has_thought_apart and _has_inline_thought(content, starts_in_a_thought or thinking):
            if "</think>" in self.style.thought_end:
                return self._split_at_stop(self._with_inline_thought(message), message)
            thought, _, text = content.partition("</think>")  # another model's, for a target that thinks otherwise
            message = message | {"reasoning_content": thought.replace("<think>", "").strip(), "content": text.lstrip()}
        elif not has_thought_apart and self.style.is_in_own_form(content):  # it lacks only its calls and its end
            message = message | {"content": self._without_prompts_part(content)}
            ending = self._text_and_calls("", message.get("tool_calls"))
            return self._split_at_stop(message["content"] + ending, message)
        elif "</think>" in content:  # only quoted: keep the template from splitting the content there
            message = message | {"reasoning_content": message.get("reasoning_content", "")}

        # The template's own rendering is best. Where it fails or drops a part, the answer is put together by hand.
        with suppress(Refusal):
            return self._split_at_stop(self._added_to_prompt(message), message)
        return self._split_at_stop(self._from_parts(message), message)

    def _split_at_stop(self, answer: str, message: Message) -> tuple[str, str | None]:
        """At the first stop token that the message does not quote. Refuses an answer that lacks part of the message."""
        stop = None
        stops = list(self.stop_pattern.finditer(answer))
        quoted = len(self.stop_pattern.findall(all_text(message)))
        if len(stops) > quoted:
            stop = stops[quoted].group()
            answer = answer[: stops[quoted].start()]
        if not _is_complete(answer, message):
            part = "tool calls" if message.get("tool_calls") else "text"
            raise Refusal(f"the target's chat template has no place for this answer's {part}")
        return answer, stop

    def _added_to_prompt(self, message: Message) -> str:
        """What the template adds to the prompt. Nothing, if it opens a finished turn otherwise than a new one."""
        finished = render(self.tokenizer, self.asked, message)
        return finished.removeprefix(self.prompt) if finished.startswith(self.prompt) else ""

    def _from_parts(self, message: Message) -> str:
        """The thought, and then the text and the calls."""
        thought = message.get("reasoning_content") or ""
        text = message["content"]
        calls = message.get("tool_calls")
        rest = self._text_and_calls(text, calls)
        if not _is_complete(rest, {"content": text, "tool_calls": calls}):  # the template drops text beside a call
            rest = self._text_and_calls("", calls)
            if self.style.text_start.strip():  # each part has a header, so bare text cannot go before the call
                thought = f"{thought}\n\n{text}".strip()
            else:
                rest = text + rest

        if thought or self.in_thought:
            return self._thought_start() + thought + self.style.thought_end + rest
        return rest

    def _with_inline_thought(self, message: Message) -> str:
        """Content with <think> tags stays as it is, but for the first tag, which the prompt may have or lack."""
        content = message["content"]
        has_first_tag = content.lstrip().startswith("<think>")
        is_doubled = self.in_thought and has_first_tag
        if is_doubled or (self.style.shows_thoughts and not self.in_thought):
            start = self._thought_start()
            has_newline = (self.prompt + start).endswith("\n")
            content = start + re.sub(r"^\s*<think>\n?" if has_newline else r"^\s*<think>", "", content)
        ending = self._text_and_calls("", message.get("tool_calls"))
        return content + (ending.removeprefix("\n") if content.endswith("\n") else ending)

    def _without_prompts_part(self, content: str) -> str:
        """Some servers put the start of the thought before the answer, although the prompt had it."""
        return content.removeprefix(self.style.thought_start) if self.in_thought else content

    def _thought_start(self) -> str:
        """As much of the style's thought_start as the prompt has not written."""
        start = self.style.thought_start
        if not self.in_thought:
            return start
        if self.style.shows_thoughts and self.prompt.endswith(start.rstrip()):
            return start.removeprefix(start.rstrip())
        return ""

    def _text_and_calls(self, text: str, calls: list[dict] | None) -> str:
        """What the template writes for these and for the turn's end, without the turn's opening or an empty thought."""
        marked = render(self.tokenizer, self.asked, {"role": "assistant", "content": MARK})
        opening, _, ending = marked.rpartition(MARK)
        if not calls:
            return (self.style.text_start if text else "") + text + ending

        opening = opening.removesuffix(self.style.text_start)
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        finished = render(self.tokenizer, self.asked, message)
        return _after_opening(finished, opening)

    def _stop_in_next_turn(self, message: Message) -> tuple[str, str | None]:
        """GLM ends an answer by opening the user's turn or the tool's. Returns the text up to that token, and it."""
        answer: Message = {"role": "assistant", "content": MARK}
        reply = {"role": "user", "content": MARK}
        if message.get("tool_calls"):
            answer["tool_calls"] = [ANY_CALL]
            reply |= {"role": "tool", "tool_call_id": ANY_CALL["id"]}
        with suppress(Refusal):
            ending = render(self.tokenizer, {"messages": [ANY_PROMPT]}, answer).rpartition(MARK)[2]
            followed = render(self.tokenizer, {"messages": [ANY_PROMPT, answer, reply]})
            _, _, after_answer = followed.partition(MARK)
            up_to_reply, _, _ = after_answer.partition(MARK)
            between = up_to_reply.removeprefix(ending)
            if stop := self.stop_pattern.search(between):
                return between[: stop.start()], stop.group()
        return "", None


def _after_opening(finished: str, opening: str) -> str:
    """`finished` from where it parts from `opening`. If they part inside a tag, from the start of that tag."""
    shared = os.path.commonprefix([opening, finished])
    if shared != opening and (half_a_tag := re.search(r"<[^<>\s]*$", shared[-64:])):
        shared = shared.removesuffix(half_a_tag.group())
    return finished.removeprefix(shared)


def _has_inline_thought(content: str, thinking: bool | None) -> bool:
    """A server with no reasoning parser leaves the thought in the text, without <think> if the prompt had that."""
    thought, closed, _ = content.partition("</think>")
    if not closed:
        return False
    if thinking is not None:
        return thinking
    if "<think>" in thought:
        return thought.lstrip().startswith("<think>")
    return thought.endswith("\n")


def _is_complete(answer: str, message: Message) -> bool:
    """Whether each part of the message has a place of its own in the answer, give or take spaces and <think> tags."""
    parts = [message.get("reasoning_content") or "", *re.split("</?think>", message["content"])]
    parts += [call["function"]["name"] for call in message.get("tool_calls") or []]
    rest = answer
    for part in parts:
        if part.strip() not in rest:
            return False
        rest = rest.replace(part.strip(), "", 1)
    return bool(answer)
