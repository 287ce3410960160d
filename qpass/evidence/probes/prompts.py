"""A probe's trials as tokens, filled out to the length asked for."""

import bisect
from random import Random
from typing import Any, NamedTuple

from qpass.evidence.probes import tasks
from qpass.evidence.probes.probe import USUAL_LENGTHS, Probe
from qpass.evidence.probes.tasks import Task

# Room to lay an answer out in another way, and to show where it ends.
_SPARE_TOKENS = 6
_FEWEST_TOKENS_IN_A_SENTENCE = 8


class Trial(NamedTuple):
    task: Task
    prompt: list[int]
    answer_length: int  # The most tokens that the model may write; the same for all of a probe's trials.

    @property
    def length(self) -> int:
        return len(self.prompt) + self.answer_length


def trials_of(probe: Probe, tokenizer: Any, context_length: int | None) -> list[Trial]:
    if probe.length and context_length and probe.length > context_length:
        raise ValueError(f"The probe {probe.name!r} is longer than the model's context of {context_length} tokens")
    usual = USUAL_LENGTHS.get(probe.kind, 0)
    length = probe.length or min(usual, context_length or usual)
    endings = [_task(probe, number, []).ending for number in range(probe.trials)]
    answer_length = _SPARE_TOKENS + max(len(tokenizer(text, add_special_tokens=False)["input_ids"]) for text in endings)
    trials = [_filled(probe, number, tokenizer, length, answer_length) for number in range(probe.trials)]
    needed = max(trial.length for trial in trials)
    if needed > (probe.length or context_length or needed):
        limit = "its length" if probe.length else f"the model's context of {context_length}"
        raise ValueError(f"The probe {probe.name!r} needs {needed} tokens, which is more than {limit}")
    return trials


def _filled(probe: Probe, number: int, tokenizer: Any, length: int, answer_length: int) -> Trial:
    """With as many sentences of filler as fit."""
    random = Random(f"filler {probe.seed} {number}")
    sentences = [tasks.filler(random) for _ in range(length // _FEWEST_TOKENS_IN_A_SENTENCE)]

    def trial(count: int) -> Trial:
        task = _task(probe, number, sentences[:count])
        return Trial(task, _prompt(task, tokenizer), answer_length)

    return trial(bisect.bisect_right(range(1, len(sentences) + 1), length, key=lambda count: trial(count).length))


def _task(probe: Probe, number: int, sentences: list[str]) -> Task:
    # Not by length or temperature, so that probes which differ only in those ask the same things.
    random = Random(f"{probe.kind} {probe.seed} {number}")
    match probe.kind:
        case "retrieval":
            return tasks.retrieval(random, sentences, depth=(number + 0.5) / probe.trials)
        case "copying":
            return tasks.copying(random, sentences)
        case "arithmetic":
            return tasks.arithmetic(random)
        case "json":
            return tasks.json_output(random)


def _prompt(task: Task, tokenizer: Any) -> list[int]:
    has_template = bool(getattr(tokenizer, "chat_template", None))
    if has_template:
        turns = [*(text for example in task.examples for text in example), task.question]
        chat = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(turns)]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    else:
        text = "".join(f"{question}\n{answer}\n\n" for question, answer in task.examples) + f"{task.question}\n"
    # A template writes its own special tokens. The search for a length passes the tokenizer's limit, which is no fault.
    return list(tokenizer(text + task.opening, add_special_tokens=not has_template, verbose=False)["input_ids"])
