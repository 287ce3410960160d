"""Speed on the CPU beside the peers, with each row's time to a first result, peak memory and KL to float32.

Speed drifts on a shared machine, so the rows are all started first and then take turns: in groups, if they do not fit
in memory at once. Each job of a compiled row is a graph of its own, and compiling them is most of a run.
"""

import argparse
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from bench import artefacts, jobs, rows, tables
from bench.contenders import CONTENDERS
from bench.results import Results, Row
from bench.schedule import Entrant, Schedule
from bench.shapes import SHAPES, TEXT_FILE, Subject


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--threads", type=rows.positive, default=2)
    rows.add_only_option(parser, CONTENDERS)
    parser.add_argument(
        "--jobs",
        nargs="+",
        type=jobs.parse,
        metavar="KIND-BATCHxTOKENS",
        help=f"by default {' '.join(map(str, jobs.LANGUAGE_JOBS))}; an encoder has one forward job",
    )
    parser.add_argument(
        "--skip",
        nargs=2,
        action="append",
        default=[],
        metavar=("ROWS", "JOBS"),
        help="two globs: those rows leave out those jobs. It may be repeated",
    )
    parser.add_argument("--rounds", type=rows.positive, default=7)
    parser.add_argument(
        "--budget",
        type=rows.positive,
        default=20,
        metavar="SECONDS",
        help="a row gets no more turns at a job that has taken this long. Decoding stops early; a pass never does",
    )
    parser.add_argument("--data", type=Path, help="has WikiText-2's files, for the KL of a pretrained text model")
    parser.add_argument("--json", type=Path, help="save the results here, as they come")
    parser.add_argument(
        "--artefacts",
        type=Path,
        help="keep quantized models and float32's logits here, and reuse them. Empty it when qpass.quantize changes. "
        "It holds pickles: use only a folder of your own",
    )
    parser.add_argument("--build-only", action="store_true", help="fill --artefacts, and time nothing")
    parser.add_argument("--caches", type=Path, help="keep compiled code here between runs, instead of starting cold")
    parser.add_argument("--layers", type=rows.positive, help="keep only this many blocks, for a quick trial")
    return parser


def parse_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    options.jobs = list(dict.fromkeys(options.jobs or shape.jobs))
    for job in options.jobs:
        if (job.kind == "forward") == shape.generates or (shape.image_side and job.length != shape.jobs[0].length):
            parser.error(f"{options.shape} cannot do {job}. Its usual jobs are {' '.join(map(str, shape.jobs))}")
    for row_glob, job_glob in options.skip:
        if not (rows.chosen(CONTENDERS, [row_glob]) and rows.chosen(list(map(str, options.jobs)), [job_glob])):
            parser.error(f"--skip {row_glob!r} {job_glob!r} matches no row, or no job")
    if not any(jobs_of(name, options) for name in rows.chosen(CONTENDERS, options.only)):
        parser.error("none of these rows does any of these jobs")
    if options.data and not (options.data / TEXT_FILE).is_file():
        parser.error(f"{options.data} has no {TEXT_FILE}")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {options.json}")
    if options.build_only and not options.artefacts:
        parser.error("--build-only needs --artefacts")
    return options


def jobs_of(name: str, options: argparse.Namespace) -> list[jobs.Job]:
    skipped = [job_glob for row_glob, job_glob in options.skip if fnmatchcase(name, row_glob)]
    return [job for job in options.jobs if job.kind in CONTENDERS[name].kinds and not rows.chosen([str(job)], skipped)]


def plan(options: argparse.Namespace, folder: Path) -> Schedule:
    subject = Subject(options.shape, options.layers, options.data, folder)
    entrants = [
        Entrant(name, Row(artefacts.is_quickly_rounded(subject, CONTENDERS[name].artefact)), row_jobs)
        for name in rows.chosen(CONTENDERS, options.only)
        if (row_jobs := jobs_of(name, options))
    ]
    settings = {
        "weights": "pretrained" if subject.shape.is_pretrained else "random",
        "blocks kept": options.layers,
        "inputs": subject.source,
        "threads": options.threads,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
        "compilers' caches": "kept" if options.caches else "cold",
        "rounds": options.rounds,
        "seconds a job": options.budget,
    }
    table = {entrant.name: entrant.row for entrant in entrants}
    results = Results(subject.shape.title, settings, list(map(str, options.jobs)), table)

    def save() -> None:
        if options.json:
            results.save(options.json)

    return Schedule(subject, entrants, results, options.threads, options.rounds, options.budget, options.caches, save)


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder:
        schedule = plan(options, options.artefacts or Path(folder))
        if options.build_only:
            schedule.build()
            return
        try:
            schedule.build()
            schedule.measure()
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        finally:
            schedule.save()
            print(tables.markdown(schedule.results))


if __name__ == "__main__":
    main()
