"""Prints a run of the speed benchmark as Markdown, from its JSON file."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from bench import jobs, rows
from bench.results import Results, Row, load

# Each has a title, our rows, and the peers whose fastest is the divisor.
COMPARISONS = [
    ("float32 eager", ["qpass *"], ["float32 eager"]),
    ("the faster float eager", ["qpass * eager"], ["float32 eager", "bfloat16 eager"]),
    ("the fastest PyTorch peer", ["qpass *"], ["float32 *", "bfloat16 *", "torchao *"]),
    ("llama.cpp at 8 bits", ["qpass w8*"], ["llama.cpp Q8_0*"]),
    ("llama.cpp at 4 bits", ["qpass w4*"], ["llama.cpp Q4_0*"]),
    ("bfloat16 compiled", ["qpass w?a16 compiled"], ["bfloat16 compiled"]),
]
FIRST_RESULT_PEER = "torchao w8a8 compiled"


def markdown(results: Results) -> str:
    sections = [_setting(results), _figures(results), _failures(results), _shares(results)]
    sections += [_ratios(results, *comparison) for comparison in COMPARISONS]
    sections.append(_first_result_ratios(results))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _setting(results: Results) -> Iterator[str]:
    yield f"## {results.title}" + " (the run did not finish)" * (not results.is_complete) + "\n"
    yield "; ".join(f"{name}: {value}" for name, value in results.settings.items() if value) + "."
    if limits := results.limits:
        yield (
            f"Memory is read at {limits.bytes_a_second / 1e9:.1f} GB/s. Billions of multiply-adds a second: "
            f"{limits.float32_product / 1e9:.0f} in a large float32 product, {limits.qpass_int8_product / 1e9:.0f} in "
            f"qpass's int8 one, and {limits.integer_peak / 1e9:.0f} at the {limits.instruction} instruction's peak."
        )


def _figures(results: Results) -> Iterator[str]:
    scored = [job for job in results.jobs if not jobs.parse(job).has_made_up_context]
    has_groups = any(row.group > 1 for row in results.rows.values())

    def cells(row: Row) -> list[str]:
        return [
            *(f"{row.rate(job):,.1f} ({len(row.rates[job])})" if job in row.rates else "" for job in results.jobs),
            f"{row.first_result_seconds:.2f}" if row.first_result_seconds else "",
            f"{row.peak_bytes / 1e9:.2f} ({(row.peak_bytes - row.idle_bytes) / 1e9:.2f})" if row.peak_bytes else "",
            *(_divergence(row.divergences.get(job)) for job in scored),
            *[str(row.group or "")] * has_groups,
        ]

    yield "Jobs are named by batch x tokens. Tokens a second, over the whole batch (turns); KL (positions scored)."
    yield "Peak memory is the process's while it is timed (less what it held before it had a model)."
    if has_groups:
        yield "The rows did not fit in memory at once. Only those of one group took turns with each other."
    headings = [*results.jobs, "first result, s", "peak GB", *(f"KL, {job}" for job in scored), *["group"] * has_groups]
    yield from _table(results, headings, {name: cells(row) for name, row in results.rows.items()})


def _divergence(scores: list[float] | None) -> str:
    return f"{statistics.fmean(scores):.5f} ({len(scores)})" if scores else ""


def _failures(results: Results) -> Iterator[str]:
    for name, row in results.rows.items():
        for reason in dict.fromkeys(row.failures.values()):
            yield f"- {name} ({', '.join(job for job in row.failures if row.failures[job] == reason)}): {reason}"


def _shares(results: Results) -> Iterator[str]:
    def share(row: Row, name: str) -> str:
        if name not in row.rates:
            return ""
        if (job := jobs.parse(name)).decodes:
            return f"{row.rate(name) / job.batch * row.weight_bytes / results.limits.bytes_a_second:.0%}"
        return f"{row.rate(name) * results.multiply_adds_a_token[name] / results.limits.integer_peak:.0%}"

    cells = {
        name: [f"{row.weight_bytes / 1e6:,.0f}", *(share(row, job) for job in results.jobs)]
        for name, row in results.rows.items()
        if row.rates and row.weight_bytes
    }
    if cells:
        yield "Share of the limit: decoding's reads of weights over the bandwidth, and a pass's linear layers over the"
        yield "integer peak. Attention and its cache are not counted."
        yield from _table(results, ["weights, MB", *results.jobs], cells)


def _ratios(results: Results, title: str, our_patterns: list[str], peer_patterns: list[str]) -> Iterator[str]:
    ours = [name for name in rows.chosen(results.rows, our_patterns) if results.rows[name].rates]
    peers = {name: results.rows[name] for name in rows.chosen(results.rows, peer_patterns)}
    fastest = {
        job: max(timed, key=lambda name: peers[name].rate(job))
        for job in results.jobs
        if (timed := [name for name in peers if job in peers[name].rates])
    }
    if not (ours and fastest):
        return

    def ratio(row: Row, job: str) -> str:
        return f"{row.rate(job) / peers[fastest[job]].rate(job):.2f}" if job in row.rates else ""

    cells = {name: [ratio(results.rows[name], job) for job in fastest] for name in ours}
    untimed = [", ".join(name for name in peers if job not in peers[name].rates) for job in fastest]
    if list(peers) != [title]:
        cells["the fastest peer"] = list(fastest.values())
    if any(untimed):
        cells["peers not timed"] = untimed
    yield f"Over {title}" + (":" if list(peers) == [title] else f" (of {', '.join(peers)}):")
    yield from _table(results, list(fastest), cells)


def _first_result_ratios(results: Results) -> Iterator[str]:
    seconds = {name: row.first_result_seconds for name, row in results.rows.items() if row.first_result_seconds}
    if FIRST_RESULT_PEER in seconds and (ours := rows.chosen(seconds, ["qpass * compiled*"])):
        yield f"Time to the first compiled result, over that of {FIRST_RESULT_PEER} (less is better):"
        cells = {name: [f"{seconds[name] / seconds[FIRST_RESULT_PEER]:.2f}"] for name in ours}
        yield from _table(results, ["first result"], cells)


def _table(results: Results, headings: list[str], cells: dict[str, list[str]]) -> Iterator[str]:
    """Padded, so that it also reads in a terminal."""
    quick = {name for name, row in results.rows.items() if row.is_quickly_rounded}
    lines = [["", *headings], *([name + " (quick rounding)" * (name in quick), *row] for name, row in cells.items())]
    widths = [max(4, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    yield ""
    for name, *figures in lines:
        yield "| " + " | ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("json", type=Path)
    print(markdown(load(parser.parse_args().json)))
