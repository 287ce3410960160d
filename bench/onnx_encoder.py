"""A text classifier in onnxruntime: how many of SST-2's answers change, and the time for a batch."""

import csv
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

import qpass
from bench import models, onnx_runs, rows

Batch = dict[str, torch.Tensor]
INPUTS = ("input_ids", "attention_mask")
SHAPES = ((8, 128), (1, 16), (2, 512))


def load(name: str) -> torch.nn.Module:
    return models.pretrained(name, task="SequenceClassification").eval()


def with_qpass(name: str, calibration: list[Batch], path: Path, preset: str) -> None:
    print(qpass.export_onnx(qpass.quantize(load(name), preset, calibration=calibration, target="onnx"), path))


def in_float(name: str, calibration: list[Batch], path: Path) -> None:
    example = {key: torch.ones(2, 7, dtype=torch.long) for key in INPUTS}
    axes = dict.fromkeys(INPUTS, ("batch", "length"))
    torch.onnx.export(load(name), (), path, kwargs=example, dynamic_shapes=axes, external_data=False, verbose=False)


def with_onnxruntime(name: str, calibration: list[Batch], path: Path, is_static: bool, **options: Any) -> None:
    in_float(name, calibration, path)
    onnx_runs.quantize_in_place(path, map(_feed, calibration) if is_static else None, **options)


ROWS: dict[str, Callable[[str, list[Batch], Path], None]] = {
    "float32": in_float,
    "quantize_dynamic": partial(with_onnxruntime, is_static=False),
    "quantize_static": partial(with_onnxruntime, is_static=True),
    "quantize_static, products only": partial(
        with_onnxruntime, is_static=True, op_types_to_quantize=["MatMul", "Gemm"]
    ),
    "qpass w8a8-static": partial(with_qpass, preset="w8a8-static"),
    "qpass w8a8": partial(with_qpass, preset="w8a8"),
}


def sentences(path: Path, name: str) -> list[Batch]:
    """One to a batch, so that there is no padding, and no sentence's answer depends on another."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    with path.open(encoding="utf-8-sig", newline="") as file:
        texts = [row[0] for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row]
    return [{key: batch[key] for key in INPUTS} for batch in (tokenizer(text, return_tensors="pt") for text in texts)]


def _feed(batch: Batch) -> dict[str, np.ndarray]:
    return {key: tensor.numpy() for key, tensor in batch.items()}


def main() -> None:
    options = onnx_runs.parser(__spec__.name, __doc__, ROWS, models.DISTILBERT).parse_args()
    calibration, test = (sentences(options.data / f"sst2-{part}.tsv", options.model) for part in ("calibration", "dev"))
    with onnx_runs.builder(options) as built:
        names = rows.chosen(ROWS, ["float32", *options.only])
        sessions = {
            name: onnx_runs.session(built(name, partial(ROWS[name], options.model, calibration))) for name in names
        }
    text, times = torch.cat([batch["input_ids"][0] for batch in test]), []
    for shape in SHAPES:
        tokens = text[: shape[0] * shape[1]].view(shape)
        feed = _feed({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
        times.append(onnx_runs.milliseconds(sessions, feed, options.rounds))
    headings = (f"ms, {batch} x {length} |" for batch, length in SHAPES)
    print(f"| | answers changed of {len(test)} | logit error |", *headings, "\n" + "| --- " * (3 + len(SHAPES)) + "|")
    logits = {
        name: np.concatenate([own.run(None, _feed(batch))[0] for batch in test]) for name, own in sessions.items()
    }
    for name, own in logits.items():
        changed = (own.argmax(1) != logits["float32"].argmax(1)).sum()
        error = np.linalg.norm(own - logits["float32"]) / np.linalg.norm(logits["float32"])
        print(f"| {name} | {changed} | {error:.2%} |", *(f"{taken[name]:.1f} |" for taken in times))


if __name__ == "__main__":
    main()
