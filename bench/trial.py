"""What is measured of one row, inside its own process."""

import statistics
import time
from collections import Counter

import torch
from torch import Tensor

from bench import artefacts, memory
from bench.contenders import CONTENDERS
from bench.jobs import DECODE_STEPS, Job
from bench.reference import Reference, divergences
from bench.shapes import Subject

# A turn repeats a short job for this long, since its first run finds the caches full of another model.
TURN_SECONDS = 0.5
# A first pass only warms up, unless it is so long that being first makes no difference.
LONG_PASS_SECONDS = 15


class Trial:
    def __init__(self, name: str, subject: Subject, jobs: list[Job]) -> None:
        # Past its limit, Dynamo would run a row eagerly and say nothing.
        torch._dynamo.config.recompile_limit = 8 + 4 * len(jobs)
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        self.runner = CONTENDERS[name].start(subject)
        self.references: dict[Job, Reference] = {job: artefacts.load_reference(subject, job) for job in jobs}
        self.passes: Counter[Job] = Counter()

    def weight_bytes(self) -> int:
        return self.runner.weight_bytes

    def first_result_seconds(self, job: Job) -> float:
        """To a pass's logits, or to the token of the first step after the prompt."""
        start = time.perf_counter()
        if job.decodes:
            self.runner.decode(job, self._batch(job), 2, lambda: False)
        else:
            self.runner.run_pass(job, self._batch(job))
        return time.perf_counter() - start

    def prepare(self, job: Job) -> None:
        self.runner.prepare(job, self._batch(job))

    def forbid_compiling(self) -> None:
        """So that what is scored and what is timed can only be the same graphs."""
        torch.compiler.set_stance("fail_on_recompile")

    def score_decoding(self, job: Job, most_seconds: float) -> list[float]:
        """The KL of each step, with the text forced in place of the greedy choice."""
        tokens, expected, _ = self.references[job]
        self.references[job] = Reference(tokens, None)  # The logits are large, and not the row's.
        scores: list[list[float]] = []

        def choose(logits: Tensor) -> Tensor:
            step = len(scores)
            scores.append(divergences(expected[step - 1], logits) if step else [])
            return tokens[:, job.length + step]

        self.runner.decode(job, self._batch(job), DECODE_STEPS + 1, _Clock(most_seconds), choose)
        return [score for step in scores for score in step]

    def take_turn(self, job: Job, most_seconds: float) -> tuple[float, list[float], int]:
        """Tokens a second, the KL of the passes whose inputs were new, and the process's peak bytes."""
        rates, scores, start = [], [], time.perf_counter()
        while not rates or time.perf_counter() - start < TURN_SECONDS:
            if job.decodes:
                clock = _Clock(most_seconds)
                self.runner.decode(job, self._batch(job), DECODE_STEPS + 1, clock)
                rates.append(job.batch * clock.steps_a_second())
                continue
            seconds, new_scores = self._time_pass(job)
            scores += new_scores
            if self.passes[job] > 1 or seconds > LONG_PASS_SECONDS:
                rates.append(job.batch * job.length / seconds)
        return statistics.median(rates), scores, memory.peak_bytes()

    def _time_pass(self, job: Job) -> tuple[float, list[float]]:
        index, expected, batch = self.passes[job], self.references[job].logits, self._batch(job)
        start = time.perf_counter()
        logits = self.runner.run_pass(job, batch)
        seconds = time.perf_counter() - start
        self.passes[job] += 1
        return seconds, divergences(expected[index], logits) if index < len(expected) else []

    def _batch(self, job: Job) -> Tensor:
        inputs = self.references[job].inputs
        return (inputs[:, : job.length] if job.decodes else inputs[self.passes[job] % len(inputs)]).clone()


class _Clock:
    """Called after each token; says when to stop. It starts at the first, so the prompt's pass is not counted."""

    def __init__(self, most_seconds: float) -> None:
        self.most_seconds, self.times = most_seconds, []

    def __call__(self) -> bool:
        self.times.append(time.perf_counter())
        return self.times[-1] - self.times[0] > self.most_seconds

    def steps_a_second(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])
