"""The text of each kind of probe, and how an answer is scored."""

import itertools
import json
import re
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

_NAMES = ("Anna", "Boris", "Carla", "David", "Elena", "Farid", "Grace", "Hiro", "Ines", "Jonas", "Kofi", "Laura")
_CITIES = ("Paris", "Cairo", "Lima", "Oslo", "Tokyo", "Dublin", "Madrid", "Delhi", "Vienna", "Boston", "Sydney")
_THINGS = (
    *("apple", "anchor", "basket", "bridge", "candle", "castle", "copper", "desert", "engine", "feather", "garden"),
    *("hammer", "island", "jacket", "kettle", "ladder", "lemon", "marble", "mirror", "needle", "orange", "pencil"),
    *("pillow", "rabbit", "river", "saddle", "silver", "temple", "tiger", "violin", "wagon", "window"),
)
_PEOPLE = ("baker", "sailor", "teacher", "farmer", "painter", "doctor", "traveller", "student", "miner", "weaver")
_MOODS = ("quiet", "young", "tired", "cheerful", "careful", "old", "busy", "patient")
_ACTIONS = ("walked past", "waited near", "talked about", "looked at", "returned to", "rested beside", "thought of")
_PLACES = ("market", "harbour", "school", "station", "library", "meadow", "square", "mill", "orchard", "museum")
_TIMES = ("at dawn", "after lunch", "in the rain", "before dark", "all morning", "in spring", "once again")
_COPIED_WORDS = 12
_JSON_OPENING = '{"'


class Task(NamedTuple):
    question: str
    opening: str  # The start of the answer, which is written for the model.
    ending: str  # The rest of a right answer.
    judge: Callable[[str, str], float]  # Takes the model's ending, and the right one.
    examples: tuple[tuple[str, str], ...] = ()  # Questions with their answers, shown first.

    @property
    def answer(self) -> str:
        return self.opening + self.ending

    def score(self, continuation: str) -> float:
        # An encoder-decoder starts its answer afresh, so it may say the opening again.
        return self.judge(continuation.strip().removeprefix(self.opening), self.ending)


def filler(random: Random) -> str:
    mood, person, action, place, time = map(random.choice, (_MOODS, _PEOPLE, _ACTIONS, _PLACES, _TIMES))
    return f"The {mood} {person} {action} the {place} {time}."


def retrieval(random: Random, sentences: list[str], depth: float) -> Task:
    opening, ending = f"The secret code of the {random.choice(_THINGS)} is", f" {random.randrange(10_000, 100_000)}."
    at = round(depth * len(sentences))
    text = " ".join([*sentences[:at], opening + ending, *sentences[at:]])
    return Task(f"{text}\nWhat is the secret code?", opening, ending, _same_number)


def copying(random: Random, sentences: list[str]) -> Task:
    opening, ending = "The password is:", f" {' '.join(random.sample(_THINGS, _COPIED_WORDS))}."
    text = " ".join([opening + ending, *sentences])
    return Task(f"{text}\nRepeat the password exactly.", opening, ending, _words_in_order)


def arithmetic(random: Random) -> Task:
    pairs = random.sample(list(itertools.product(range(10, 50), range(2, 10))), 3)
    *shown, asked = [Task(f"What is {a} + {b}?", f"{a} + {b} =", f" {a + b}", _same_number) for a, b in pairs]
    return asked._replace(examples=tuple((task.question, task.answer) for task in shown))


def json_output(random: Random) -> Task:
    people = zip(random.sample(_NAMES, 2), random.sample(range(18, 90), 2), random.sample(_CITIES, 2), strict=True)
    shown, asked = itertools.starmap(_record, people)
    return asked._replace(examples=((shown.question, shown.answer),))


def _record(name: str, age: int, city: str) -> Task:
    answer = json.dumps({"name": name, "age": age, "city": city})
    question = f"Write as JSON: {name} is {age} and lives in {city}."
    return Task(question, _JSON_OPENING, answer.removeprefix(_JSON_OPENING), _same_fields)


def _same_number(answer: str, right: str) -> float:
    return float(re.findall(r"-?\d+(?:[.,]\d+)*", answer)[:1] == re.findall(r"\d+", right))


def _words_in_order(answer: str, right: str) -> float:
    """The share of the words that come before the first mistake."""
    pairs = zip(re.findall(r"\w+", answer), re.findall(r"\w+", right), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))) / _COPIED_WORDS


def _same_fields(answer: str, right: str) -> float:
    """Nothing unless it parses; then the share of the fields, asked for or added, that are right."""
    try:
        found: dict[str, Any] = json.JSONDecoder().raw_decode(_JSON_OPENING + answer)[0]
    except json.JSONDecodeError:
        return 0.0
    wanted = json.loads(_JSON_OPENING + right)
    return sum(found.get(key) == value for key, value in wanted.items()) / len(found | wanted)
