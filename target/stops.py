"""Which tokens end a text.

The generation config lists them, but a fine-tuned model's often has only its base model's. So the other ends that the
checkpoint names are added, unless its chat template also puts them in the middle of an answer.
"""

import numpy as np
from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

# Marker words, to be found again in a rendered chat
THOUGHT = "Musing"
ANSWER = "Farewell"
THOUGHT_KEYS = ("thinking", "reasoning", "reasoning_content")  # where templates look for a message's reasoning


def find_stop_ids(
    text_config: PreTrainedConfig, generation_config: GenerationConfig, tokenizer: PreTrainedTokenizerBase | None
) -> list[int]:
    in_config = eos_ids(text_config)
    stop_ids = eos_ids(generation_config) or in_config
    if tokenizer is not None:
        candidates = [*in_config, tokenizer.eos_token_id, *_end_of_turn(tokenizer)]
        allowed = set(tokenizer.added_tokens_decoder)  # a stale id in a config can be an ordinary word
        allowed -= _tokens_inside_a_turn(tokenizer)
        stop_ids = stop_ids + [token for token in candidates if token in allowed]
    return list(dict.fromkeys(stop_ids))


def eos_ids(config: PreTrainedConfig | GenerationConfig) -> list[int]:
    """A config's `eos_token_id`, which may be one id, several or None, as a list."""
    ids = getattr(config, "eos_token_id", None)
    return [] if ids is None else np.ravel(ids).tolist()


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The first token that the chat template puts after an answer, whitespace aside. Empty if there is none."""
    after_answer = _render(tokenizer, content=ANSWER).partition(ANSWER)[2]
    for token in tokenizer.encode(after_answer, add_special_tokens=False):
        if str(tokenizer.decode(token)).strip():
            return [token]
    return []


def _tokens_inside_a_turn(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens that the chat template puts between the reasoning and the answer, or a tool call."""
    reasoning = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
    call = {"type": "function", "function": {"name": ANSWER, "arguments": {}}}
    with_answer = _render(tokenizer, **reasoning, content=ANSWER)
    with_call = _render(tokenizer, **reasoning, content="", tool_calls=[call])  # some keep reasoning only here
    between = ""
    for chat in (with_answer, with_call):
        if THOUGHT in chat and ANSWER in chat:
            between += chat[chat.index(THOUGHT) : chat.index(ANSWER)]
    if "<|channel|>" in with_answer:  # gpt-oss ends its reasoning like this, even if its template renders none
        between += "<|end|>"
    return set(tokenizer.encode(between, add_special_tokens=False))


def _render(tokenizer: PreTrainedTokenizerBase, **reply: object) -> str:
    """A chat of one question and this reply. Empty if there is no template, or if it rejects such a chat."""
    chat: list[dict] = [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False))
    except (TemplateError, ValueError, TypeError, LookupError):
        return ""
