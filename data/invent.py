"""Prompts from a small target, which continues a user turn that an opener has begun.

Left alone it asks the same few things, so each turn starts with a model-written opener whose blanks are filled
at random. An opener comes with a pattern that says where such a prompt ends, as a small model tends to run on.
"""

import random
import re
from typing import Any

from common.messages import Refusal
from data.jobs import Job, Request
from data.layouts import Message
from data.render import encode, open_turn
from target.info import TargetInfo

MAX_PROMPT_TOKENS = 256
TRIES = 4  # then the last attempt stands, so that even a model that writes gibberish finishes

_BLANKS = {
    "topic": """volcanoes, the Roman Empire, sleep, electric cars, jazz, bees, inflation, the Moon, chess, vaccines,
        remote work, coral reefs, baking bread, the printing press, black holes, learning a language, football,
        ancient Egypt, climate change, photography, saving money, the internet, gardening, democracy, dinosaurs,
        running, Shakespeare, machine learning, coffee, the Silk Road, friendship, earthquakes, public transport,
        genetics, video games, the French Revolution, meditation, solar power, cinema, a job interview, rainforests,
        copyright, dogs, architecture, passwords, nutrition, Antarctica, a small business, Greek myths, recycling,
        the human brain, travel in Japan, painting, farming, social media, gravity, moving house, philosophy""",
    "form": """a short story, a poem, an email, a blog post, a speech, a letter, a dialogue, an advertisement,
        a news report, a review, an essay, a diary entry, a lesson plan""",
    "tone": "formal, friendly, concise, persuasive, vivid, cheerful, professional, simple",
    "name": """Aisha, Ben, Carlos, Dana, Elena, Farid, Grace, Hiro, Ivan, Julia, Kofi, Lena, Mateo, Nora, Omar, Priya,
        Quinn, Rosa, Sam, Tara, Uma, Victor, Wendy, Yusuf, Zoe, Tom, Mary, Jack, Emily, Mr. Lee, Mrs. Brown""",
    "things": """apples, books, stickers, pencils, tickets, cookies, marbles, shirts, plants, stamps, bottles, toys,
        cupcakes, chairs, notebooks, oranges, candles, balloons, cards, sandwiches""",
    "place": "bakery, school, farm, shop, library, factory, club, hotel, museum, market stall",
    "period": "day, week, month",
    "few": "2, 3, 4, 5, 6, 7, 8, 9, 10, 12",
    "many": "14, 15, 16, 18, 20, 24, 25, 28, 30, 32, 36, 40, 45, 48, 50, 60, 64, 72, 75, 80, 90, 100, 120, 150, 200",
    "verb": "count, find, remove, sum, sort, filter, group, get, reverse, merge, check, split",
    "kind": "even, odd, unique, largest, smallest, negative, repeated, prime, common, adjacent, first, missing",
    "part": "vowels, words, digits, spaces, letters, brackets, palindromes, prefixes, capitals, duplicates",
    "input": """a list of integers, a string, two strings, a dictionary, a list of words, a positive integer,
        a matrix, two sorted lists, a file name, a list of tuples, a sentence, a date, a binary tree""",
}

_QUESTION = r"[^?]{8,}\?"
_SENTENCE = r".{8,}?[.?!](?=\s|$)"
_DOCSTRING = r'[^`]{16,}?"""'
_PARAGRAPH = r"[^`]{60,}[.?!](?=\s|$)"
_ENOUGH = {_QUESTION: ("?",), _SENTENCE: (". ", ".\n", "? ", "?\n"), _DOCSTRING: ('"""', "`")}

# category: (share in percent, where the continuation ends, openers)
_CATEGORIES = {
    "chat": (10, _QUESTION, [
        "I have been thinking about {topic} lately, and",
        "My friend {name} and I disagree about {topic}.",
        "I need some advice on {topic}. I",
        "Hi! I am new to {topic}. Can you",
    ]),
    "writing": (12, _SENTENCE, [
        "Write {form} about {topic} that",
        "Write {form} in a {tone} tone about",
        "Please draft {form} for {name}, who",
        "Imagine that you are an expert on {topic}. Write {form}",
    ]),
    "knowledge": (13, _QUESTION, [
        "I have a question about {topic}. Why",
        "When it comes to {topic}, how",
        "What is the difference between {topic} and",
        "Can you explain how {topic}",
        "In the context of {topic}, what",
    ]),
    "maths": (30, _QUESTION, [
        "{name} has {many} {things} and gives {few} of them to",
        "{name} buys {few} {things} for ${few} each and",
        "A {place} sells {many} {things} every {period}.",
        "{name} has {few} times as many {things} as {name}. If",
        "{name} earns ${many} per {period} and spends",
        "There are {many} {things} in a {place}. Half of",
        "{name} drives {many} miles in {few} hours.",
        "A {place} packs {many} {things} into boxes of {few}.",
        "{name} pays ${many} for {things} and gets a discount of",
        "{name} is {few} years older than {name}, who is",
    ]),
    "code": (10, _SENTENCE, [
        "Write a Python function that takes {input} and returns",
        "Write a Python program to {verb} the {kind}",
        "How do I {verb} the {part} in {input} in Python, so that",
        "Implement a Python class for a {place} that",
    ]),
    "completion": (10, _DOCSTRING, [
        'Complete this function:\n\n```python\ndef {verb}_{kind}(numbers: list[int]):\n    """Return',
        'Fill in the body.\n\n```python\ndef {verb}_{part}(text: str):\n    """Given a string,',
        'Finish the Python code below.\n\n```python\ndef {verb}_{kind}_{part}(items, n):\n    """\n    Given',
        'Implement this:\n\n```python\nfrom typing import List\n\n\ndef {verb}_{kind}(values: List[int]):\n    """',
    ]),
    "summary": (8, _PARAGRAPH, [
        "Summarize this text in a few sentences.",
        "What are the main points of the following passage?",
        "Give a {tone} summary of this:",
    ]),
    "edit": (7, _PARAGRAPH, [
        "Rewrite this text to be more {tone}.",
        "Correct any mistakes in the passage below, and keep the rest as it is.",
        "Edit the following paragraph for clarity:",
    ]),
    "text": (0, _SENTENCE, [  # for base models alone
        "The history of {topic}",
        "{name} had always wondered about {topic}, and",
        "A new report on {topic} says that",
        "Here is {form} about {topic}:",
    ]),
}  # fmt: skip


def invent(tokenizer: Any, chance: random.Random, seen: set[str], max_tokens: int) -> Job:
    """Make up one prompt of at most max_tokens that is not in seen, and add it there."""
    [category] = chance.choices(list(_CATEGORIES), [share for share, _, _ in _CATEGORIES.values()])
    category = category if tokenizer.chat_template else "text"
    _, ending, openers = _CATEGORIES[category]
    for _ in range(TRIES):
        opener = _fill(chance.choice(openers), chance)
        if ending == _PARAGRAPH:
            opener += "\n\n"
            order = _fill("Write a detailed paragraph about {topic}, in a {tone} tone.", chance)
            request = Request({"messages": [{"role": "user", "content": order}]}, 112, 0.8, chance.getrandbits(31))
        else:
            length = 32 if ending == _SENTENCE else 64
            request = Request(
                open_turn(tokenizer, [])[0] + opener, length, 0.8, chance.getrandbits(31), _ENOUGH[ending]
            )
        reply = yield request
        rest = reply["content"] if reply else ""
        clean = re.match(ending, rest, re.DOTALL)
        prompt = opener + (clean.group() if clean else rest) + ("\n```" if ending == _DOCSTRING else "")
        prompt = shorten(tokenizer, prompt, max_tokens)
        if clean and fingerprint(prompt) not in seen:
            break
    seen.add(fingerprint(prompt))
    return {"messages": [{"role": "user", "content": prompt}], "category": category}


def fingerprint(prompt: str) -> str:
    """Prompts that differ only in case, spacing or punctuation are the same prompt."""
    return re.sub(r"\W", "", prompt).casefold()


def shorten(tokenizer: Any, text: str, max_tokens: int) -> str:
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False)[:max_tokens])


def _fill(opener: str, chance: random.Random) -> str:
    return re.sub(r"{(\w+)}", lambda blank: chance.choice(_BLANKS[blank[1]].split(",")).strip(), opener)


# ---------------------------------------------------------------------------------------------------------------------
# Prompts from a capable target: given an open user turn of its own chat template, it writes what a user would.
#
# This is Magpie's method (arXiv 2406.08464). The hints and first words below are model-written.

SYSTEM, FOREIGN, LONG, FOLLOW_UP = 0.3, 0.25, 0.12, 0.35  # the share of conversations with each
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


def is_capable(target: TargetInfo) -> bool:
    """From about a billion parameters. A smaller target rambles, or asks the same few things."""
    return bool(target.tokenizer.chat_template) and target.is_large


def improvise(tokenizer: Any, chance: random.Random, seen: set[str], max_tokens: int) -> Job:
    """Make up a conversation's start, of about max_tokens at most, whose prompt is not in seen, and add it there."""
    task = chance.choice(_TASKS.split(",")).strip()
    language = chance.choice(list(_FIRST_WORDS)) if chance.random() < FOREIGN else "English"
    hint = [{"role": "system", "content": f"The user needs help with {task}, and writes in {language}."}]
    system = []
    try:
        open_turn(tokenizer, hint)
    except Refusal:  # this template has no system turn
        hint = []
    if hint and chance.random() < SYSTEM:
        order = f'Write a short system prompt for an assistant that helps with {task}. Begin with "You".'
        text = yield from _ask(order, min(96, max_tokens // 4), chance)
        system = [{"role": "system", "content": text}] if text else []
    room = min(MAX_PROMPT_TOKENS, max_tokens // 2)
    for _ in range(TRIES):
        start = chance.choice(_FIRST_WORDS.get(language, "").split() or [""])
        prompt, ended = yield from user_turn(tokenizer, hint, start, room, chance)
        if ended and fingerprint(prompt) not in seen:
            break
    prompt = shorten(tokenizer, prompt, room)  # bytes that are not UTF-8 come back as more tokens
    seen.add(fingerprint(prompt))
    if chance.random() < LONG:
        spare = max_tokens - room - sum(len(encode(tokenizer, message["content"])) for message in system)
        document = yield from _document(tokenizer, prompt, int(chance.uniform(0.25, 1) * spare), chance)
        order, ended = yield from user_turn(tokenizer, [], f"{document}\n\n{chance.choice(_ORDERS)}", room, chance)
        prompt = order if ended else f"{document}\n\n{prompt}"
    return {"messages": [*system, {"role": "user", "content": prompt}], "category": language}


def user_turn(tokenizer: Any, messages: list[Message], start: str, room: int, chance: random.Random) -> Job:
    """What the user says after these messages, from this start on, and whether it came to an end."""
    try:
        opening, closing = open_turn(tokenizer, messages)
    except Refusal:
        return start, False
    reply = yield Request(opening + start, max(room, 1), 1.0, chance.getrandbits(31))
    if reply is None:
        return start, False
    text, closed, _ = reply["content"].partition(closing)  # a user's turn need not end on a stop token
    return (start + text).strip(), bool(text.strip()) and (bool(closed) or "cut_short" not in reply)


def _document(tokenizer: Any, prompt: str, length: int, chance: random.Random) -> Job:
    """Texts on the prompt's subject, one after another, up to this many tokens."""
    texts: list[str] = []
    while (room := length - len(encode(tokenizer, "\n\n".join(texts)))) > 32 and len(texts) <= length // 128:
        form = chance.choice(_DOCUMENTS.split(",")).strip()
        order = f"Write {form}, long and detailed, on the subject of this message and in its language:\n\n{prompt}"
        texts.append((yield from _ask(order, room, chance)))
    return shorten(tokenizer, "\n\n".join(texts).strip(), max(length, 0))


def _ask(order: str, room: int, chance: random.Random) -> Job:
    """The target's answer, without a last sentence that was cut short."""
    reply = yield Request({"messages": [{"role": "user", "content": order}]}, max(room, 1), 0.8, chance.getrandbits(31))
    whole = reply and re.match(r".*[.!?。\n]" if "cut_short" in reply else ".*", reply["content"], re.DOTALL)
    return whole.group().strip() if whole else ""
