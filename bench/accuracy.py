"""How far each way of quantizing moves a model's predictions on WikiText-2. The head stays float unless a row says."""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import qpass
from bench import llm_compressor, models, rows, torchao_w8a8
from bench.methods import METHODS

WINDOW = 512
OTHER_WINDOWS = 4
Texts = list[list[Tensor]]


def with_qpass(model: nn.Module, windows: list[Tensor], preset: Any, data: bool | str, head: bool = False) -> nn.Module:
    calibration = data if isinstance(data, str) else windows if data else None
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path) if data == "self" else None
    skip = [] if head else [models.HEAD]
    return qpass.quantize(model, preset, calibration=calibration, tokenizer=tokenizer, skip=skip, inplace=True)


# Each takes a float model of its own and the calibration windows.
ROWS: dict[str, Callable[[nn.Module, list[Tensor]], nn.Module]] = {
    "float32": lambda model, _: model,
    "bfloat16": lambda model, _: models.in_bfloat16(model),
    "qpass w8a8, no data": partial(with_qpass, preset="w8a8", data=False),
    "qpass w8a8, calibrated": partial(with_qpass, preset="w8a8", data=True),
    "qpass w8a8-static": partial(with_qpass, preset="w8a8-static", data=True),
    "qpass w8a16, no data": partial(with_qpass, preset="w8a16", data=False),
    "qpass w8a8, no data, head too": partial(with_qpass, preset="w8a8", data=False, head=True),
    "qpass w8a8-static, head too": partial(with_qpass, preset="w8a8-static", data=True, head=True),
    "qpass w4a16, no data": partial(with_qpass, preset="w4a16", data=False),
    "qpass w4a16, self": partial(with_qpass, preset="w4a16", data="self"),
    **{f"qpass {name}, calibrated": partial(with_qpass, preset=name, data=True) for name in ("w4a16", "w4a8", "w4a4")},
    "qpass w4a16, no data, head too": partial(with_qpass, preset="w4a16", data=False, head=True),
    **{f"method: {name}": partial(with_qpass, preset=recipe, data=True) for name, recipe in METHODS.items()},
    **{
        f"llm-compressor {method}{tuning}": partial(llm_compressor.quantize, method=method, hadamard=bool(tuning))
        for method in typing.get_args(llm_compressor.Method)
        for tuning in ("", ", Hadamard")
    },
    "torchao w8a8, no data": lambda model, _: torchao_w8a8.quantize(model, skip=[models.HEAD]),
}
NAME_WIDTH = max(map(len, ROWS)) + 2


def read_windows(path: Path, model_name: str, count: int) -> list[Tensor]:
    text = path.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(model_name)(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < count * WINDOW:
        raise ValueError(f"{path} has {len(tokens)} tokens, too few for {count} windows of {WINDOW}")
    return list(torch.tensor(tokens[: count * WINDOW]).view(count, 1, WINDOW))


class Recorded(nn.Module):
    """Stands for the float model, whose logits for each window were found once for all rows."""

    def __init__(self, logits: list[Tensor]) -> None:
        super().__init__()
        self._logits = iter(logits)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return next(self._logits)


@torch.no_grad()
def record_logits(model: nn.Module, texts: Texts, path: Path) -> None:
    torch.save([model(window).logits for windows in texts for window in windows], path)


def measure(name: str, load: Callable[[], nn.Module], calibration: list[Tensor], texts: Texts, logits: Path) -> str:
    model = load()
    torch.manual_seed(0)
    start, processor_start = time.perf_counter(), time.process_time()
    quantized = ROWS[name](model, calibration)
    seconds, processor_seconds = time.perf_counter() - start, time.process_time() - processor_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    if not logits.exists():
        record_logits(load(), texts, logits)
    reference = Recorded(torch.load(logits, mmap=True))
    scores, *others = (qpass.evaluate(quantized, reference=reference, data=windows) for windows in texts)
    costs = f"{seconds:9.0f}{processor_seconds:7.0f}{peak:9.1f}"
    return f"{scores.kl:9.5f}{scores.perplexity:12.3f}{scores.top1:8.1%}{costs}" + "".join(
        f"{o.kl:9.5f}" for o in others
    )


def measure_apart(python: str, name: str, logits: Path) -> str:
    """Runs this very command for one row, so that its peak memory is its own. A repeated option's last counts."""
    command = [python, "-m", __spec__.name, *sys.argv[1:], "--logits", str(logits), "--only", name]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has wikitext2-valid.txt and wikitext2-test.txt")
    parser.add_argument("--model", default=models.SMOLLM)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="the interpreter of llm-compressor's environment")
    parser.add_argument("--calibration-windows", type=rows.positive, default=32)
    parser.add_argument("--test-windows", type=rows.positive, default=16)
    parser.add_argument("--layers", type=rows.positive, help="keep only this many blocks, for a quick trial")
    parser.add_argument("--also", nargs="+", type=Path, default=[], metavar="TEXT", help="more files to score")
    parser.add_argument("--logits", type=Path, help=argparse.SUPPRESS)
    rows.add_only_option(parser, ROWS)
    options = parser.parse_args()
    try:
        calibration = read_windows(options.data / "wikitext2-valid.txt", options.model, options.calibration_windows)
        test = read_windows(options.data / "wikitext2-test.txt", options.model, options.test_windows)
        texts = [test, *(read_windows(path, options.model, OTHER_WINDOWS) for path in options.also)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    load, names = partial(models.pretrained, options.model, options.layers), rows.chosen(ROWS, options.only)
    if options.logits:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # The peers log there.
                figures = measure(names[0], load, calibration, texts, options.logits)
        except Exception as error:
            figures = rows.why_missing(error)
        print(figures)
        return

    cut = f", first {options.layers} blocks" if options.layers else ""
    print(f"{options.model}{cut}: {len(calibration)} windows of {WINDOW} to calibrate, {len(test)} to score")
    headings = f"{'KL':>9}{'perplexity':>12}{'top-1':>8}{'seconds':>9}{'CPU s':>7}{'peak GB':>9}"
    print(f"{'':{NAME_WIDTH}}{headings}", *(f"KL on {path.name}" for path in options.also), sep="  ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        logits = Path(folder) / "logits.pt"
        for name in names:
            python = options.llm_compressor if name.startswith("llm-compressor") else None
            print(f"{name:{NAME_WIDTH}}{measure_apart(python or sys.executable, name, logits)}", flush=True)


if __name__ == "__main__":
    main()
