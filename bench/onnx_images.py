"""A timm image model in onnxruntime: float, qpass, and onnxruntime's own static quantizer on the same float graph.

The images are crops of scikit-image's sample photos. Calibration and test crops come from different photos.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from onnxruntime.quantization import QuantType
from skimage import data
from torch import Tensor, nn

import qpass
from bench import onnx_runs, rows

# Those that ship with scikit-image, in alphabetical order. They go to calibration and test in turn.
PHOTOS = (
    *("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "moon", "retina", "rocket", "stereo_motorcycle", "text"),
)
BATCH = 8


def crops(names: tuple[str, ...], count: int, config: dict, seed: int) -> Tensor:
    """Random squares, of a third to all of a photo's shorter side, resized and normalized as the model wants."""
    generator = torch.Generator().manual_seed(seed)
    photos = [_photo(name) for name in names]
    images = []
    for index in range(count):
        photo = photos[index % len(photos)]
        size, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(photo.shape[1:]) * (1 + 2 * size) / 3)
        top, left = int(down * (photo.shape[1] - side)), int(across * (photo.shape[2] - side))
        square = photo[None, :, top : top + side, left : left + side]
        images.append(F.interpolate(square, config["input_size"][1:], mode="bilinear", antialias=True))
    mean, deviation = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    return ((torch.cat(images) - mean) / deviation).contiguous()


def _photo(name: str) -> Tensor:
    pixels = getattr(data, name)()
    photo = torch.tensor(pixels[0] if isinstance(pixels, tuple) else pixels) / 255
    return photo.expand(3, -1, -1) if photo.ndim == 2 else photo.permute(2, 0, 1)


def in_float(model: nn.Module, calibration: Tensor, path: Path) -> None:
    settings = {"opset_version": 21, "external_data": False, "verbose": False}
    torch.onnx.export(model, (calibration[:2],), path, dynamic_shapes=({0: "batch"},), **settings)


def with_qpass(model: nn.Module, calibration: Tensor, path: Path) -> None:
    quantized = qpass.quantize(model, "w8a8-static", calibration=calibration.split(BATCH), target="onnx")
    print(qpass.export_onnx(quantized, path))


def with_onnxruntime(model: nn.Module, calibration: Tensor, path: Path, **options: Any) -> None:
    in_float(model, calibration, path)
    onnx_runs.quantize_in_place(path, _feeds(calibration), **options)


def _feeds(images: Tensor) -> list[dict[str, np.ndarray]]:
    return [{"x": batch.numpy()} for batch in images.split(BATCH)]


_per_channel = partial(with_onnxruntime, activation_type=QuantType.QUInt8, per_channel=True)
ROWS: dict[str, Callable[[nn.Module, Tensor, Path], None]] = {
    "float32": in_float,
    "quantize_static": with_onnxruntime,
    # On x86 without VNNI, its signed weights saturate unless they are kept to 7 bits.
    "quantize_static, per channel, 7-bit weights": partial(_per_channel, reduce_range=True),
    "quantize_static, per channel, unsigned weights": partial(_per_channel, weight_type=QuantType.QUInt8),
    "qpass w8a8-static": with_qpass,
}


def main() -> None:
    parser = onnx_runs.parser(__spec__.name, __doc__, ROWS, "resnet18.a1_in1k", reads_text=False)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = timm.create_model(options.model, pretrained=True).eval()
    calibration = crops(PHOTOS[::2], 32, model.pretrained_cfg, seed=0)
    test = crops(PHOTOS[1::2], 128, model.pretrained_cfg, seed=1)
    with onnx_runs.builder(options) as built:
        names = rows.chosen(ROWS, ["float32", *options.only])
        sessions = {name: onnx_runs.session(built(name, partial(ROWS[name], model, calibration))) for name in names}
    logits = {name: np.concatenate([own.run(None, feed)[0] for feed in _feeds(test)]) for name, own in sessions.items()}
    times = [onnx_runs.milliseconds(sessions, *_feeds(test[:size]), options.rounds) for size in (1, BATCH)]
    print(f"| | logit error | same top-1, of {len(test)} | ms, batch 1 | ms, batch {BATCH} |\n" + "| --- " * 5 + "|")
    for name, own in logits.items():
        error = np.linalg.norm(own - logits["float32"]) / np.linalg.norm(logits["float32"])
        agreed = (own.argmax(1) == logits["float32"].argmax(1)).sum()
        print(f"| {name} | {error:.2%} | {agreed} |", *(f"{taken[name]:.1f} |" for taken in times))


if __name__ == "__main__":
    main()
