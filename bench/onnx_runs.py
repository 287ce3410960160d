"""What the ONNX benchmarks share: their options, folders that are built once, sessions, and timing in turns."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime import quantization

from bench import artefacts, rows

THREADS = 2
# Long enough for the last session's threads to stop spinning.
_PAUSE_SECONDS = 0.1


def parser(
    module: str, description: str, names: Collection[str], model: str, reads_text: bool = True
) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    if reads_text:
        options.add_argument("--data", type=Path, required=True, help="the folder of texts")
    options.add_argument("--model", default=model)
    options.add_argument("--artefacts", type=Path, help="a folder in which to keep the exports, and find them again")
    options.add_argument("--rounds", type=rows.positive, default=15)
    rows.add_only_option(options, names)
    return options


@contextlib.contextmanager
def builder(options: argparse.Namespace) -> Iterator[Callable[[str, Callable[[Path], object]], Path]]:
    """Gives a function from a row's name, and what writes its `model.onnx`, to that file."""
    with tempfile.TemporaryDirectory() as spare:

        def built(name: str, write: Callable[[Path], object]) -> Path:
            folder = Path(options.artefacts or spare, Path(options.model).name, name)
            if not folder.exists():
                with artefacts.writing(folder) as unfinished, contextlib.redirect_stdout(sys.stderr):
                    unfinished.mkdir()
                    write(unfinished / "model.onnx")
            return folder / "model.onnx"

        yield built


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def quantize_in_place(path: Path, feeds: Iterable[dict[str, Any]] | None, **options: Any) -> None:
    """By onnxruntime's own tools: statically if there is data."""
    prepared = path.with_stem("prepared")
    # This folds the transposes of large weights, whose products the quantizer would leave in float.
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    if feeds is None:
        quantization.quantize_dynamic(prepared, path, **options)
    else:
        quantization.quantize_static(prepared, path, _Reader(feeds), **options)
    prepared.unlink()


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def milliseconds(
    sessions: dict[str, onnxruntime.InferenceSession], feed: dict[str, Any], rounds: int
) -> dict[str, float]:
    def timer(own: onnxruntime.InferenceSession) -> float:
        own.run(None, feed)  # Brings its weights back into the cache.
        return 1000 * seconds_of(lambda: own.run(None, feed))

    return in_turns({name: partial(timer, own) for name, own in sessions.items()}, rounds)


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each one's times, after a round to warm up. Taking turns shares out the machine's moods."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            time.sleep(_PAUSE_SECONDS)
            seconds[name].append(timer())
    return {name: statistics.median(taken[1:]) for name, taken in seconds.items()}
