"""How far each way of quantizing moves a model's predictions on WikiText-2. The head stays float unless a row says."""

import argparse
import contextlib
import subprocess
import sys
import time
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import qpass
from bench import llm_compressor, models, onnx_models, rows, torchao_w8a8

WINDOW = 512


def with_qpass(model: nn.Module, windows: list[Tensor], preset: str, data: bool, head: bool = False) -> nn.Module:
    skip = [] if head else [models.HEAD]
    return qpass.quantize(model, preset, calibration=windows if data else None, skip=skip, inplace=True)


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
    "qpass onnx w8a8, no data, head too": lambda model, _: onnx_models.from_qpass(model, "w8a8"),
    "qpass onnx w8a8, calibrated, head too": lambda model, windows: onnx_models.from_qpass(model, "w8a8", windows),
    "qpass onnx w8a8-static, head too": lambda model, windows: onnx_models.from_qpass(model, "w8a8-static", windows),
    "onnxruntime quantize_dynamic, head too": lambda model, _: onnx_models.from_quantize_dynamic(model),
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


def measure(name: str, load: Callable[[], nn.Module], calibration: list[Tensor], test: list[Tensor]) -> str:
    model = load()
    torch.manual_seed(0)
    start = time.perf_counter()
    quantized = ROWS[name](model, calibration)
    seconds = time.perf_counter() - start
    scores = qpass.evaluate(quantized, reference=load(), data=test)
    return f"{scores.kl:9.5f}{scores.perplexity:12.3f}{scores.top1:8.1%}{seconds:12.1f}"


def measure_with(python: str, name: str) -> str:
    """Runs this very command for one row under another interpreter. Of an option given twice, the last counts."""
    command = [python, "-m", __spec__.name, *sys.argv[1:], "--llm-compressor=", "--only", name]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return table.splitlines()[-1][NAME_WIDTH:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has wikitext2-valid.txt and wikitext2-test.txt")
    parser.add_argument("--model", default=models.SMOLLM)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="the interpreter of llm-compressor's environment")
    parser.add_argument("--calibration-windows", type=rows.positive, default=32)
    parser.add_argument("--test-windows", type=rows.positive, default=16)
    parser.add_argument("--layers", type=rows.positive, help="keep only this many blocks, for a quick trial")
    rows.add_only_option(parser, ROWS)
    options = parser.parse_args()
    try:
        calibration = read_windows(options.data / "wikitext2-valid.txt", options.model, options.calibration_windows)
        test = read_windows(options.data / "wikitext2-test.txt", options.model, options.test_windows)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    load = partial(models.pretrained, options.model, options.layers)

    cut = f", first {options.layers} blocks" if options.layers else ""
    print(f"{options.model}{cut}: {len(calibration)} windows of {WINDOW} to calibrate, {len(test)} to score")
    print(f"{'':{NAME_WIDTH}}{'KL':>9}{'perplexity':>12}{'top-1':>8}{'quantize s':>12}", flush=True)
    for name in rows.chosen(ROWS, options.only):
        try:
            if options.llm_compressor and name.startswith("llm-compressor"):
                figures = measure_with(options.llm_compressor, name)
            else:
                with contextlib.redirect_stdout(sys.stderr):  # The peers log there.
                    figures = measure(name, load, calibration, test)
        except Exception as error:
            figures = rows.why_missing(error)
        print(f"{name:{NAME_WIDTH}}{figures}", flush=True)


if __name__ == "__main__":
    main()
