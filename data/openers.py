"""The first words of a small target's prompts. All are model-written, and their blanks are filled at random."""

import random
import re
from typing import Any, NamedTuple


class Category(NamedTuple):
    share: int  # of all prompts, in percent
    ending: str  # a pattern for where the target's continuation ends, as a small model tends to run on
    openers: list[str]


BLANKS = {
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

QUESTION = r"[^?]{8,}\?"
SENTENCE = r".{8,}?[.?!](?=\s|$)"
DOCSTRING = r'[^`]{16,}?"""'
PARAGRAPH = r"[^`]{60,}[.?!](?=\s|$)"
# Stop strings, after which the rest of a continuation is not used.
ENOUGH = {QUESTION: ("?",), SENTENCE: (". ", ".\n", "? ", "?\n"), DOCSTRING: ('"""', "`")}

CATEGORIES = {
    "chat": Category(10, QUESTION, [
        "I have been thinking about {topic} lately, and",
        "My friend {name} and I disagree about {topic}.",
        "I need some advice on {topic}. I",
        "Hi! I am new to {topic}. Can you",
    ]),
    "writing": Category(12, SENTENCE, [
        "Write {form} about {topic} that",
        "Write {form} in a {tone} tone about",
        "Please draft {form} for {name}, who",
        "Imagine that you are an expert on {topic}. Write {form}",
    ]),
    "knowledge": Category(13, QUESTION, [
        "I have a question about {topic}. Why",
        "When it comes to {topic}, how",
        "What is the difference between {topic} and",
        "Can you explain how {topic}",
        "In the context of {topic}, what",
    ]),
    "maths": Category(30, QUESTION, [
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
    "code": Category(10, SENTENCE, [
        "Write a Python function that takes {input} and returns",
        "Write a Python program to {verb} the {kind}",
        "How do I {verb} the {part} in {input} in Python, so that",
        "Implement a Python class for a {place} that",
    ]),
    "completion": Category(10, DOCSTRING, [
        'Complete this function:\n\n```python\ndef {verb}_{kind}(numbers: list[int]):\n    """Return',
        'Fill in the body.\n\n```python\ndef {verb}_{part}(text: str):\n    """Given a string,',
        'Finish the Python code below.\n\n```python\ndef {verb}_{kind}_{part}(items, n):\n    """\n    Given',
        'Implement this:\n\n```python\nfrom typing import List\n\n\ndef {verb}_{kind}(values: List[int]):\n    """',
    ]),
    "summary": Category(8, PARAGRAPH, [
        "Summarize this text in a few sentences.",
        "What are the main points of the following passage?",
        "Give a {tone} summary of this:",
    ]),
    "edit": Category(7, PARAGRAPH, [
        "Rewrite this text to be more {tone}.",
        "Correct any mistakes in the passage below, and keep the rest as it is.",
        "Edit the following paragraph for clarity:",
    ]),
    "text": Category(0, SENTENCE, [  # for base models alone
        "The history of {topic}",
        "{name} had always wondered about {topic}, and",
        "A new report on {topic} says that",
        "Here is {form} about {topic}:",
    ]),
}  # fmt: skip


def fill(opener: str, tokenizer: Any, rng: random.Random) -> str:
    return re.sub(r"{(\w+)}", lambda blank: rng.choice(BLANKS[blank[1]].split(",")).strip(), opener)
