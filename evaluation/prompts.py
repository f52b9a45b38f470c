"""The prompts that tau and speed are measured on: those of a user's files, or the built-in ones."""

import random
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase as Tokenizer

from common.messages import Refusal
from data import read_conversations
from data.layouts import Conversation, FollowUps, Message
from data.render import encode_to_answer

BUILT_IN = {  # model-written
    "chat": [
        "How can I make a small flat feel bigger?",
        "Explain to a child why the seasons change.",
        "My neighbour's dog barks all night. How do I bring it up without starting a quarrel?",
        "What should I look at before I buy a second-hand bicycle?",
        "Write a short note to thank a colleague who covered my shift.",
        "Why does bread go stale faster in the fridge?",
        "I have an hour a day to learn the guitar. How should I spend it?",
        "Tell a short story about a night guard in a museum of clocks.",
        "What is the difference between a marsh and a swamp?",
        "Suggest three things to do with a grandparent on a rainy afternoon.",
    ],
    "maths": [
        "A ferry carries 45 cars a trip and makes 6 trips a day. How many cars does it carry in 5 days?",
        "Noor reads 18 pages an hour. Her book has 270 pages and she has read 90. How many hours are left?",
        "A kiln holds 36 mugs. A potter fires it 4 times, and 11 mugs crack. How many whole mugs are there?",
        "A tent costs $160 and is marked down by 15%. What is the new price?",
        "Three friends share a taxi fare of $42 and add a tip of $6. How much does each pay?",
        "A pond holds 900 litres and loses 25 litres a day. After how many days is it half empty?",
        "Ines is twice as old as her cousin, and their ages add up to 39. How old is Ines?",
        "A rug is 3 metres long and 2 metres wide. Edging costs $7 a metre. What does it cost to edge the rug?",
        "A choir has 48 singers. A quarter are tenors and a third are altos. How many are neither?",
        "Kofi rows 750 metres in 3 minutes. At that pace, how long does he take to row 4 kilometres?",
    ],
    "code": [
        "Write a Python function that tests whether a year is a leap year.",
        "Write binary search in Python.",
        "Write a Python function that turns a number of seconds into hours, minutes and seconds.",
        "Write an SQL query that lists the library members who have more than three books on loan.",
        "Write a JavaScript function that splits an array into chunks of a given size.",
        "Write a Python class for a parking lot, with methods to enter, leave and count the free spaces.",
        "Write a shell script that renames every .jpeg file in a folder to .jpg.",
        "Write a Python function that returns the initials of a full name.",
        "Write a C function that counts the set bits in an unsigned integer.",
        "Write a Python generator that yields the moving average of a list of numbers.",
    ],
}


class Question(NamedTuple):
    """A place in a conversation at which the target would write an answer."""

    conversation: Conversation
    length: int  # how many of its messages come before that answer

    @property
    def messages(self) -> list[Message]:
        return self.conversation.get("messages", [])[: self.length]

    def user_texts(self) -> list[str]:
        """All that the user says in the conversation."""
        if "text" in self.conversation:
            return [self.conversation["text"]]
        return [message["content"] for message in self.conversation["messages"] if message["role"] == "user"]

    def last_words(self) -> str:
        """The text that the answer follows."""
        return self.messages[-1]["content"] if self.messages else self.conversation.get("text", "")

    def encode(self, tokenizer: Tokenizer, thinking: bool = False, max_length: int = sys.maxsize) -> list[int]:
        """The prompt's tokens. Plain text is all prompt."""
        asked = self.conversation | {"messages": self.messages, "thinking": thinking}
        return encode_to_answer(tokenizer, asked, max_length)


def questions_of(conversation: Conversation) -> list[Question]:
    """A row that ends on a prompt is measured whole, and a finished conversation at each of its answers."""
    roles = [message["role"] for message in conversation.get("messages", [])]
    if "user" not in roles:
        return [Question(conversation, len(roles))]
    first_prompt_end = roles.index("user") + 1
    if isinstance(conversation, FollowUps):  # Spec-Bench's later turns refer to answers that the row does not have
        return [Question(conversation, first_prompt_end)]
    if roles[-1] != "assistant":
        return [Question(conversation, len(roles))]
    places = range(first_prompt_end, len(roles))  # a greeting before the user has spoken answers nothing
    answers = [place for place in places if roles[place] == "assistant" and roles[place - 1] != "assistant"]
    return [Question(conversation, place) for place in answers]


def draw_questions(conversations: Iterable[Conversation], count: int, seed: int = 0) -> list[Question]:
    """Up to `count` of all the conversations' questions, at random."""
    questions = [question for conversation in conversations for question in questions_of(conversation)]
    return random.Random(seed).sample(questions, min(count, len(questions)))


def draw_prompts(
    data: str | None, count: int, categories: str | None, seed: int, fields: str | None = None
) -> list[tuple[Question, list[str]]]:
    """`count` questions from each file, or built-in ones with no file. Each comes with the groups that it counts in."""
    if data is None:
        return _built_in()[:count]
    paths = data.split(",")
    stems = [Path(path).stem for path in paths]
    wanted = [name.strip() for name in categories.split(",")] if categories else []
    found = set()
    drawn = []
    for path, stem in zip(paths, stems, strict=True):
        rows = list(read_conversations(path, fields))
        found |= {row.get("category") for row in rows}
        if wanted:
            rows = [row for row in rows if row.get("category") in (None, *wanted)]  # one that names none is kept
        if not rows:
            raise Refusal(f"{path} has no row in the categories {categories}: name others")
        name = stem if stems.count(stem) == 1 else path  # chat/test.jsonl and code/test.jsonl are two groups
        for question in draw_questions(rows, count, seed):
            groups = [name]
            if "category" in question.conversation:
                groups.append(f"{name}: {question.conversation['category']}")
            drawn.append((question, groups))
    if missing := [name for name in wanted if name not in found]:
        raise Refusal(f"no row of {data} has the category {missing[0]}: take it out of categories")
    return drawn


def _built_in() -> list[tuple[Question, list[str]]]:
    """One from each group at a time, so that the first n are an even mix."""
    drawn = []
    for place in range(max(map(len, BUILT_IN.values()))):
        for group, texts in BUILT_IN.items():
            if place < len(texts):
                conversation = {"messages": [{"role": "user", "content": texts[place]}]}
                drawn.append((Question(conversation, 1), [group]))
    return drawn
