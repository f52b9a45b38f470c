"""The first words of a small target's prompts. All are model-written, and their blanks are filled at random."""

import random
import re
from functools import lru_cache
from typing import Any, NamedTuple


class Category(NamedTuple):
    share: int  # of all prompts, in percent
    ending: str  # a pattern for where the target's continuation ends, as a small model tends to run on
    openers: list[str]


VOCABULARY_TOPICS = 0.5  # the share of topics that are a word of the target's vocabulary, since any list is short
BLANKS = {
    "topic": """volcanoes, the Roman Empire, sleep, electric cars, jazz, bees, inflation, the Moon, chess, vaccines,
        remote work, coral reefs, baking bread, the printing press, black holes, learning a language, football,
        ancient Egypt, climate change, photography, saving money, the internet, gardening, democracy, dinosaurs,
        running, Shakespeare, machine learning, coffee, the Silk Road, friendship, earthquakes, public transport,
        genetics, video games, the French Revolution, meditation, solar power, cinema, a job interview, rainforests,
        copyright, dogs, architecture, passwords, nutrition, Antarctica, a small business, Greek myths, recycling,
        the human brain, travel in Japan, painting, farming, social media, gravity, moving house, philosophy,
        the Cold War, photosynthesis, taxes, opera, the immune system, bridges, poetry, batteries, world trade, rivers,
        the Renaissance, stress, elections, evolution, advertising, camping, quantum physics, raising children, tea,
        the stock market, satellites, human rights, statistics, whales, city life, medieval castles, exams, fashion,
        chemical reactions, free will, robots, deserts, the Industrial Revolution, public speaking, pollution, yoga,
        databases, weddings, slavery, electricity, museums, leadership, bacteria, a road trip, journalism, memory,
        unemployment, the oceans, religion, aeroplanes, teamwork, Italian food, privacy, storms, old age, the law,
        space travel, online learning, poverty, theatre, nuclear energy, habits, migration, cycling, art history""",
    "role": """a doctor, a teacher, a pirate, a detective, a chef, a tour guide, a historian, a robot, a coach,
        a lawyer, a wizard, an astronaut, a journalist, a farmer, a scientist, a shopkeeper, a poet, a king, a nurse,
        an engineer, a therapist, a comedian, a time traveller, a film critic, a banker, an old sailor, a cat""",
    "reader": "a child, a beginner, a student, my boss, a customer, my grandmother, an expert, a new colleague",
    "number": "three, four, five, ten, some, a few",
    "form": """a short story, a poem, an email, a blog post, a speech, a letter, a dialogue, an advertisement,
        a news report, a review, an essay, a diary entry, a lesson plan, a song, a fairy tale, a cover letter,
        a product description, an outline, a scene, a proposal, a guide, an invitation, a paragraph""",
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
    "chat": Category(12, QUESTION, [
        "I have been thinking about {topic} lately, and",
        "My friend {name} and I disagree about {topic}.",
        "I need some advice on {topic}. I",
        "Hi! I am new to {topic}. Can you",
        "What is the best way to",
        "How can I get better at {topic} if",
        "I am {role}, and I wonder",
        "What do you think about {topic}? Is",
        "I am worried about {topic}. What should",
        "Could you recommend",
        "Next {period} I am going to",
        "Do you have any tips on {topic} for",
        "Should I",
    ]),
    "writing": Category(16, SENTENCE, [
        "Write {form} about {topic} that",
        "Write {form} in a {tone} tone about",
        "Please draft {form} for {name}, who",
        "Imagine that you are an expert on {topic}. Write {form}",
        "Write {form} for {reader} about",
        "Compose {form} on {topic}, with",
        "Create {form} in which {role}",
        "Tell me a story about {name}, {role} who",
        "Help me write {form} to",
        "Describe a place where",
        "Come up with {number} ideas for",
        "I need {form} about {topic}. It should",
        "Write {form} that mentions {topic} and {topic}, and",
    ]),
    "knowledge": Category(15, QUESTION, [
        "I have a question about {topic}. Why",
        "When it comes to {topic}, how",
        "What is the difference between {topic} and",
        "Can you explain how {topic}",
        "In the context of {topic}, what",
        "What is {topic}, and",
        "Why is {topic}",
        "How does {topic} affect",
        "What are the main",
        "What are the pros and cons of {topic} for",
        "Who was",
        "What would happen if",
        "How has {topic} changed",
        "Is it true that {topic}",
        "What role does {topic} play in",
    ]),
    "explanation": Category(13, SENTENCE, [
        "Explain {topic} to {reader}, and",
        "Describe how {topic}",
        "Compare {topic} with",
        "List {number} ways in which {topic}",
        "Discuss the effects of {topic} on",
        "Give me {number} examples of",
        "Tell me about {topic} and",
        "Outline the steps to",
        "Make a plan for {topic} that",
        "Argue for or against the view that {topic}",
        "Analyze the",
    ]),
    "role-play": Category(7, QUESTION, [
        "You are {role}. Stay in character. What",
        "Pretend to be {role} who loves {topic}. How",
        "Act as {role}. I have come to you because",
        "Let's play a game: you are {role}, and I am {role}. Why",
        "Answer as {role} would. What do you make of {topic}, and",
        "Imagine that you are {name}, {role} from",
    ]),
    "maths": Category(17, QUESTION, [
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
        "{name} spends {many} minutes a day on",
        "A class has {many} students, and {few} of",
        "A recipe needs {few} cups of",
        "Last {period}, {name} saved ${many}.",
        "A rectangle is {many} cm long and",
        "If {few}x + {few} = {many},",
    ]),
    "code": Category(7, SENTENCE, [
        "Write a Python function that takes {input} and returns",
        "Write a Python program to {verb} the {kind}",
        "How do I {verb} the {part} in {input} in Python, so that",
        "Implement a Python class for a {place} that",
        "Write a JavaScript function to {verb}",
        "Write an SQL query for a {place} that",
        "Write a C++ program that reads {input} and",
    ]),
    "completion": Category(7, DOCSTRING, [
        'Complete this function:\n\n```python\ndef {verb}_{kind}(numbers: list[int]):\n    """Return',
        'Fill in the body.\n\n```python\ndef {verb}_{part}(text: str):\n    """Given a string,',
        'Finish the Python code below.\n\n```python\ndef {verb}_{kind}_{part}(items, n):\n    """\n    Given',
        'Implement this:\n\n```python\nfrom typing import List\n\n\ndef {verb}_{kind}(values: List[int]):\n    """',
    ]),
    "summary": Category(3, PARAGRAPH, [
        "Summarize this text in a few sentences.",
        "What are the main points of the following passage?",
        "Give a {tone} summary of this:",
    ]),
    "edit": Category(3, PARAGRAPH, [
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
    def choose(blank: re.Match) -> str:
        if blank[1] == "topic" and rng.random() < VOCABULARY_TOPICS and _words(tokenizer):
            return rng.choice(_words(tokenizer))
        return rng.choice(BLANKS[blank[1]].split(",")).strip()

    return re.sub(r"{(\w+)}", choose, opener)


@lru_cache(maxsize=1)
def _words(tokenizer: Any) -> list[str]:
    """The vocabulary's long words. Ġ and ▁ are how tokenizers spell the space before one."""
    return sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("[Ġ▁][A-Za-z][a-z]{5,}", token))
