"""The order of a run: what is built first, which rows are in memory together, and their turns."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import artefacts, limits, memory, rows
from bench.contenders import CONTENDERS
from bench.jobs import DECODE, Job
from bench.results import Results, Row
from bench.shapes import Subject
from bench.trial import Trial
from bench.worker import Worker

# For activations, long caches and the errors of the estimates.
SPARE_BYTES = 2e9
START = time.perf_counter()


def in_groups(needs: dict[str, float], room: float) -> list[list[str]]:
    """The smallest rows first, so that as many as possible take turns with each other."""
    groups: list[list[str]] = []
    for name in sorted(needs, key=needs.get):
        if not groups or sum(needs[each] for each in [*groups[-1], name]) > room:
            groups.append([])
        groups[-1].append(name)
    return groups


@dataclass
class Entrant:
    """A row and the jobs that it still has. A job that fails is dropped, with its reason."""

    name: str
    row: Row
    jobs: list[Job]
    worker: Worker | None = None

    @contextlib.contextmanager
    def noting_failure(self, *jobs: Job) -> Iterator[None]:
        """Of these jobs; by default of all."""
        try:
            yield
        except Exception as error:
            self.drop(list(jobs) or self.jobs, rows.why_missing(error))

    def drop(self, jobs: list[Job], reason: str) -> None:
        self.row.failures |= dict.fromkeys(map(str, jobs), reason)
        self.jobs = [job for job in self.jobs if job not in jobs]


@dataclass
class Schedule:
    subject: Subject
    entrants: list[Entrant]
    results: Results
    threads: int
    rounds: int
    budget: float
    caches: Path | None
    save: Callable[[], None]

    def build(self) -> None:
        jobs = list(dict.fromkeys(job for entrant in self.entrants for job in entrant.jobs))
        _say("Recording float32's logits")
        with Worker(self.threads) as worker:
            worker.call(artefacts.build_references, self.subject, jobs)
        for entrant in self.entrants:
            if (name := CONTENDERS[entrant.name].artefact) and not artefacts.path(self.subject, name).exists():
                _say(f"Quantizing to {name}")
                with entrant.noting_failure(), Worker(self.threads) as worker:
                    worker.call(artefacts.build, self.subject, name)
        for job in jobs:
            if not job.decodes:
                multiply_adds = artefacts.load_reference(self.subject, job).multiply_adds
                self.results.multiply_adds_a_token[str(job)] = multiply_adds / (job.batch * job.length)

    def measure(self) -> None:
        _say("Measuring the machine's limits")
        with Worker(self.threads) as worker:
            self.results.limits = worker.call(limits.measure)
        room = memory.available_bytes() - SPARE_BYTES
        entrants = {entrant.name: entrant for entrant in self.entrants if entrant.jobs}
        needs = {name: CONTENDERS[name].bytes_needed(self.subject, entrants[name].jobs) for name in entrants}
        for name in [name for name in needs if needs[name] > room]:
            reason = f"not run: it may need {needs.pop(name) / 1e9:.0f} GB of {room / 1e9:.0f}; give it fewer jobs"
            entrants[name].drop(entrants[name].jobs, reason)
        for number, names in enumerate(in_groups(needs, room), 1):
            # The largest start first: a peer is loaded in float32, and needs more then than later.
            self._measure_group([entrants[name] for name in reversed(names)], number)
        self.results.is_complete = True

    def _measure_group(self, group: list[Entrant], number: int) -> None:
        # The workers end first, so that an interrupted run does not wait for their compilers.
        with ThreadPoolExecutor(self.threads) as pool, contextlib.ExitStack() as stack:
            for entrant in group:
                _say(f"Starting {entrant.name}")
                entrant.row.group, entrant.worker = number, stack.enter_context(Worker(self.threads, self.caches))
                self._start(entrant)
            # Compiling mostly keeps one core busy, and nothing is timed meanwhile.
            list(pool.map(self._prepare, group))
            for entrant in group:
                self._score(entrant)
            self._take_turns(group)

    def _start(self, entrant: Entrant) -> None:
        with entrant.noting_failure():
            entrant.row.idle_bytes = entrant.worker.call(memory.resident_bytes)
            entrant.worker.hold(Trial, entrant.name, self.subject, entrant.jobs)
            entrant.row.weight_bytes = entrant.worker.ask(Trial.weight_bytes)
        first = DECODE if self.subject.shape.generates else self.subject.shape.jobs[0]
        if first in entrant.jobs:
            with entrant.noting_failure(first):
                entrant.row.first_result_seconds = entrant.worker.ask(Trial.first_result_seconds, first)
        self.save()

    def _prepare(self, entrant: Entrant) -> None:
        _say(f"Preparing the jobs of {entrant.name}")
        for job in entrant.jobs:
            with entrant.noting_failure(job):
                entrant.worker.ask(Trial.prepare, job)

    def _score(self, entrant: Entrant) -> None:
        if not entrant.jobs:
            return
        with entrant.noting_failure():
            entrant.worker.ask(Trial.forbid_compiling)
            for job in entrant.jobs:
                if job.decodes and not job.has_made_up_context:
                    _say(f"Scoring {job} of {entrant.name}")
                    with entrant.noting_failure(job):
                        entrant.row.divergences[str(job)] = entrant.worker.ask(Trial.score_decoding, job, self.budget)
            entrant.worker.call(memory.reset_peak)

    def _take_turns(self, group: list[Entrant]) -> None:
        spent: dict[tuple[str, Job], float] = defaultdict(float)
        for number in range(1, self.rounds + 1):
            _say(f"Timing, round {number} of {self.rounds}")
            for job in dict.fromkeys(job for entrant in group for job in entrant.jobs):
                for entrant in group:
                    if job in entrant.jobs and spent[entrant.name, job] < self.budget:
                        start = time.perf_counter()
                        self._take_turn(entrant, job)
                        spent[entrant.name, job] += time.perf_counter() - start
                self.save()

    def _take_turn(self, entrant: Entrant, job: Job) -> None:
        with entrant.noting_failure(job):
            rate, scores, entrant.row.peak_bytes = entrant.worker.ask(Trial.take_turn, job, self.budget)
            entrant.row.rates.setdefault(str(job), []).append(rate)
            entrant.row.divergences.setdefault(str(job), []).extend(scores)


def _say(message: str) -> None:
    minutes, seconds = divmod(int(time.perf_counter() - START), 60)
    print(f"{minutes:2}:{seconds:02} {message}", file=sys.stderr)
