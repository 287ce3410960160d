"""Prefill and decode tokens a second on the CPU, at batch 1, beside the peers.

Speed drifts on a shared machine, so all the rows are built first and then take turns. They are all in memory at once:
for the 1B shape, choose a few with --only.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn

from bench import limits, models, rows, worker
from bench.contenders import COMPARISONS, CONTENDERS
from bench.runners import DECODE_STEPS, PROMPT_TOKENS
from bench.worker import Job, Worker
from qpass import progress

SHAPES = {"135m": partial(models.pretrained, models.SMOLLM), "1b": models.random_llama_1b}
NAME_WIDTH = max(map(len, CONTENDERS)) + 2
JOB_WIDTH = 16


@dataclass
class Row:
    name: str
    worker: Worker
    build_seconds: float = 0
    first_seconds: float = 0
    rates: dict[Job, list[float]] = field(default_factory=dict)
    spent: dict[Job, float] = field(default_factory=lambda: defaultdict(float))
    failure: str | None = None

    def build(self, load: Callable[[], nn.Module], jobs: list[Job]) -> None:
        with self._noting_failure():
            self.build_seconds, self.first_seconds, jobs = self.worker.call(worker.build, self.name, load, jobs)
            self.rates = {job: [] for job in jobs}

    def take_turn(self, job: Job, budget: float) -> None:
        if job in self.rates and self.spent[job] < budget:
            with self._noting_failure():
                start = time.perf_counter()
                self.rates[job].append(self.worker.call(worker.take_turn, job, budget))
                self.spent[job] += time.perf_counter() - start

    def rate(self, job: Job) -> float:
        """The median, or 0 if the job was not run."""
        return statistics.median(self.rates.get(job, [0]))

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure, self.rates = rows.why_missing(error), {}
            self.worker.close()


def headings(jobs: list[Job]) -> str:
    return "".join(f"{job if job == 'decode' else f'prefill {job}':>{JOB_WIDTH}}" for job in jobs)


def rate_lines(table: dict[str, Row], jobs: list[Job]) -> Iterator[str]:
    yield f"{'tokens a second (turns)':{NAME_WIDTH}}{headings(jobs)}{'build s':>10}{'first result s':>16}"
    for name, row in table.items():
        cells = (f"{row.rate(job):,.1f} ({len(row.rates[job])})" if job in row.rates else "" for job in jobs)
        figures = "".join(cell.rjust(JOB_WIDTH) for cell in cells)
        figures += f"{row.build_seconds:10.1f}{row.first_seconds:16.1f}"
        yield f"{name:{NAME_WIDTH}}{row.failure or figures}"


def ratio_lines(table: dict[str, Row], jobs: list[Job]) -> Iterator[str]:
    measured = [name for name, row in table.items() if row.rates]
    for pattern, groups in COMPARISONS.items():
        for title, members in groups.items():
            ours, peers = rows.chosen(measured, [pattern]), rows.chosen(measured, members)
            if not (ours and peers):
                continue
            best = {job: max(table[peer].rate(job) for peer in peers) for job in jobs}
            yield f"\nOver {title}" + ("" if peers == [title] else f", the fastest of: {'; '.join(peers)}")
            for name in ours:
                ratios = (f"{table[name].rate(job) / best[job]:{JOB_WIDTH}.2f}" for job in jobs if best[job])
                yield f"{name:{NAME_WIDTH}}{''.join(ratios)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--threads", type=rows.positive, default=2)
    parser.add_argument("--prefill", nargs="+", type=rows.positive, default=[512], metavar="TOKENS")
    parser.add_argument("--rounds", type=rows.positive, default=7)
    parser.add_argument(
        "--budget",
        type=rows.positive,
        default=20,
        metavar="SECONDS",
        help="a row gets no more turns at a job that has taken this long, and its decoding stops early",
    )
    parser.add_argument("--caches", type=Path, help="keep compiled code here between runs, instead of starting cold")
    parser.add_argument("--layers", type=rows.positive, help="keep only this many blocks, for a quick trial")
    rows.add_only_option(parser, CONTENDERS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    jobs: list[Job] = [*dict.fromkeys(options.prefill), "decode"]
    torch.set_num_threads(options.threads)
    cut = f", first {options.layers} blocks" if options.layers else ""
    print(f"{options.shape}{cut}; threads: {options.threads}; {torch.backends.cpu.get_cpu_capability()}; ", end="")
    print(f"torch {torch.__version__}; compilers' caches: {options.caches or 'cold'}")
    print(f"Decode is {DECODE_STEPS} greedy steps after {PROMPT_TOKENS} tokens; the first result is its first step.")
    print(limits.describe(), end="\n\n", flush=True)

    table: dict[str, Row] = {}
    with contextlib.ExitStack() as stack:
        for name in rows.chosen(CONTENDERS, options.only):
            print(f"Building {name}", file=sys.stderr)
            process = stack.enter_context(contextlib.closing(Worker(options.threads, options.caches)))
            table[name] = Row(name, process)
            table[name].build(partial(SHAPES[options.shape], options.layers), jobs)
        for job in progress.track("Timing", jobs * options.rounds):
            for row in table.values():
                row.take_turn(job, options.budget)
    print(*rate_lines(table, jobs), *ratio_lines(table, jobs), sep="\n")


if __name__ == "__main__":
    main()
