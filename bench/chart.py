"""Draws the README's chart of tokens a second from the speed benchmark's JSON files, one row of panels for each."""

import argparse
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import rows
from bench.jobs import DECODE, PREFILL
from bench.results import Results, load

# Each bar is the fastest of its rows at that job.
BARS = {
    "qpass w4a8": ["qpass w4a8 *"],
    "llama.cpp Q4_0": ["llama.cpp Q4_0*"],
    "qpass w8a8": ["qpass w8a8 *"],
    "llama.cpp Q8_0": ["llama.cpp Q8_0*"],
    "torchao W8A8": ["torchao *"],
    "bfloat16": ["bfloat16 *"],
    "float32": ["float32 *"],
}
PANELS = {"decode": str(DECODE), f"prefill of {PREFILL.length}": str(PREFILL)}
# Middle tones on a clear background, which read on a white page and on a black one.
OURS, PEERS, INK = "#2f81f7", "#98a1ab", "#747d87"
STYLE = {"text.color": INK, "ytick.color": INK, "axes.edgecolor": INK, "font.size": 11, "svg.hashsalt": "qpass"}


def draw_panel(axes: Axes, results: Results, job: str, bars: list[str]) -> None:
    rates = [max(results.rows[name].rate(job) for name in rows.chosen(results.rows, BARS[bar])) for bar in bars]
    drawn = axes.barh(bars, rates, height=0.7, color=[OURS if bar.startswith("qpass") else PEERS for bar in bars])
    labels = [f"{rate:,.{int(rate < 100)}f}" if rate else "not timed" for rate in rates]
    for texts in (axes.bar_label(drawn, labels, padding=4), axes.get_yticklabels()):
        for bar, text in zip(bars, texts, strict=False):
            if bar.startswith("qpass"):
                text.set(color=OURS, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.2 * max(rates) or 1), ylim=(len(bars) - 0.4, -0.6))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(runs: list[Results]) -> Figure:
    figure = Figure(figsize=(9, 0.4 + 2.4 * len(runs)), layout="constrained")
    for results, panels in zip(runs, figure.subplots(len(runs), len(PANELS), sharey="row", squeeze=False), strict=True):
        bars = [bar for bar, patterns in BARS.items() if rows.chosen(results.rows, patterns)]
        for axes, (title, job) in zip(panels, PANELS.items(), strict=True):
            draw_panel(axes, results, job, bars)
            axes.set_title(f"{results.title}: {title}", loc="left", fontsize=11, fontweight="bold")
    machines = dict.fromkeys(f"{run.settings['threads']} threads, {run.settings['instructions']}" for run in runs)
    caption = f"Tokens a second at batch 1 ({'; '.join(machines)}). Each bar is its fastest setting that was timed."
    figure.supxlabel(caption, fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("json", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="an .svg or .png file")
    options = parser.parse_args()
    with rc_context(STYLE):
        figure = draw([load(path) for path in options.json])
        # Without a date, the same results give the same file.
        figure.savefig(options.output, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
