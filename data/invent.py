"""Prompts that the target makes up, when there is no data.

A small target asks the same few things if it is left alone. So it continues a user's turn that an opener has begun.
A capable one is given an open user's turn of its own chat template, and writes what a user would. That is Magpie's
method (arXiv 2406.08464). The hints and first words below are model-written.
"""

import random
import re
from typing import Any

from common.messages import Refusal
from data.jobs import Job, Request
from data.layouts import Message
from data.openers import CATEGORIES, DOCSTRING, ENOUGH, PARAGRAPH, SENTENCE, fill
from data.render import encode, open_turn
from target.info import TargetInfo

MAX_PROMPT_TOKENS = 256
TRIES = 4  # then the last attempt stands, so that even a model that writes gibberish finishes


def is_capable(target: TargetInfo) -> bool:
    return bool(target.tokenizer.chat_template) and target.is_large


def shorten(tokenizer: Any, text: str, max_tokens: int) -> str:
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return tokenizer.decode(ids[:max_tokens])


# ---------------------------------------------------------------------------------------------------------------------
# A small target


def invent(tokenizer: Any, rng: random.Random, max_tokens: int) -> Job:
    """Make up one prompt of at most `max_tokens`."""
    [name] = rng.choices(list(CATEGORIES), [category.share for category in CATEGORIES.values()])
    if not tokenizer.chat_template:  # a base model
        name = "text"
    _, ending, openers = CATEGORIES[name]
    for _ in range(TRIES):
        opener = fill(rng.choice(openers), tokenizer, rng)
        if ending == PARAGRAPH:  # the opener is an order, and the target writes the passage that it is about
            opener += "\n\n"
            order = fill("Write a detailed paragraph about {topic}, in a {tone} tone.", tokenizer, rng)
            reply = yield Request({"messages": [{"role": "user", "content": order}]}, 112, 0.8, rng.getrandbits(31))
        else:
            opening, _ = open_turn(tokenizer, [])
            length = 32 if ending == SENTENCE else 64
            reply = yield Request(opening + opener, length, 0.8, rng.getrandbits(31), ENOUGH[ending])
        continuation = reply["content"] if reply else ""
        ended = re.match(ending, continuation, re.DOTALL)
        prompt = opener + (ended.group() if ended else continuation)
        if ending == DOCSTRING:
            prompt += "\n```"
        prompt = shorten(tokenizer, prompt, max_tokens)
        if ended:
            break
    return {"messages": [{"role": "user", "content": prompt}], "category": name}


# ---------------------------------------------------------------------------------------------------------------------
# A capable target

# The share of conversations that have each of these.
SYSTEM = 0.3  # a system prompt
FOREIGN = 0.25  # another language than English
LONG = 0.12  # a long document in the prompt
FOLLOW_UP = 0.35  # another turn after an answer

_TASKS = """programming, debugging code, SQL and data analysis, shell commands, web development, a maths word problem,
    algebra and proofs, a logic puzzle, science, history, law, health, money, business, travel, cooking, study,
    creative writing, emails and letters, editing a text, translation, role-play, planning, personal advice"""
_FIRST_WORDS = {
    "Chinese": "请 我 如何", "Spanish": "¿Cómo Necesito Escribe", "French": "Pourquoi Je Écris",
    "German": "Wie Ich Schreibe", "Russian": "Как Мне Напиши", "Portuguese": "Qual Preciso Escreva",
    "Japanese": "私は なぜ 次の", "Korean": "어떻게 저는 다음", "Italian": "Perché Vorrei Scrivi",
}  # fmt: skip
_DOCUMENTS = "an article, a report, a manual, a source file, meeting notes, an email thread, a story, a table of data"
_ORDERS = ("Summarize the above", "Based on the text above,", "Rewrite the", "From the above, list", "Question:")


def improvise(tokenizer: Any, rng: random.Random, max_tokens: int) -> Job:
    """Make up a conversation's start, of about `max_tokens` at most."""
    task = rng.choice(_TASKS.split(",")).strip()
    language = rng.choice(list(_FIRST_WORDS)) if rng.random() < FOREIGN else "English"
    hint = [{"role": "system", "content": f"The user needs help with {task}, and writes in {language}."}]
    try:
        open_turn(tokenizer, hint)
    except Refusal:  # this template has no system turn
        hint = []

    system_prompt = ""
    if hint and rng.random() < SYSTEM:
        order = f'Write a short system prompt for an assistant that helps with {task}. Begin with "You".'
        system_prompt = yield from _ask(order, min(96, max_tokens // 4), rng)

    room = min(MAX_PROMPT_TOKENS, max_tokens // 2)
    first_words = _FIRST_WORDS[language].split() if language in _FIRST_WORDS else [""]
    for _ in range(TRIES):
        prompt, ended = yield from user_turn(tokenizer, hint, rng.choice(first_words), room, rng)
        if ended:
            break
    prompt = shorten(tokenizer, prompt, room)  # bytes that are not UTF-8 come back as more tokens

    if rng.random() < LONG:
        spare = max_tokens - room - len(encode(tokenizer, system_prompt))
        document = yield from _document(tokenizer, prompt, int(rng.uniform(0.25, 1) * spare), rng)
        start = f"{document}\n\n{rng.choice(_ORDERS)}"
        document_and_order, ended = yield from user_turn(tokenizer, [], start, room, rng)
        prompt = document_and_order if ended else f"{document}\n\n{prompt}"

    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return {"messages": [*messages, {"role": "user", "content": prompt}], "category": language}


def user_turn(tokenizer: Any, messages: list[Message], start: str, room: int, rng: random.Random) -> Job:
    """What the user says after these messages, from this start on, and whether it came to an end."""
    try:
        opening, closing = open_turn(tokenizer, messages)
    except Refusal:
        return start, False
    reply = yield Request(opening + start, max(room, 1), 1.0, rng.getrandbits(31))
    if reply is None:
        return start, False
    text, closed, _ = reply["content"].partition(closing)  # a user's turn need not end on a stop token
    came_to_an_end = bool(closed) or "cut_short" not in reply
    return (start + text).strip(), came_to_an_end and bool(text.strip())


def _document(tokenizer: Any, prompt: str, length: int, rng: random.Random) -> Job:
    """Texts on the prompt's subject, one after another, up to this many tokens."""
    texts: list[str] = []
    for _ in range(length // 128 + 1):
        room = length - len(encode(tokenizer, "\n\n".join(texts)))
        if room <= 32:
            break
        form = rng.choice(_DOCUMENTS.split(",")).strip()
        order = f"Write {form}, long and detailed, on the subject of this message and in its language:\n\n{prompt}"
        text = yield from _ask(order, room, rng)
        texts.append(text)
    return shorten(tokenizer, "\n\n".join(texts).strip(), max(length, 0))


def _ask(order: str, room: int, rng: random.Random) -> Job:
    """The target's answer, without a last sentence that was cut short."""
    reply = yield Request({"messages": [{"role": "user", "content": order}]}, max(room, 1), 0.8, rng.getrandbits(31))
    if reply is None:
        return ""
    if "cut_short" not in reply:
        return reply["content"].strip()
    whole_sentences = re.match(r".*[.!?。\n]", reply["content"], re.DOTALL)
    return whole_sentences.group().strip() if whole_sentences else ""
