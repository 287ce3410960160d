"""A timm image model in onnxruntime: float, qpass, and onnxruntime's own static quantizer on the same float graph.

The images are crops of scikit-image's sample photos. Calibration and test crops come from different photos.
"""

import argparse
import logging
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import timm
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from skimage import data
from torch import Tensor, nn

import qpass

# Those that ship with scikit-image, in alphabetical order. They go to calibration and test in turn.
PHOTOS = (
    *("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "grass", "gravel"),
    *("hubble_deep_field", "immunohistochemistry", "moon", "retina", "rocket", "stereo_motorcycle", "text"),
)
BATCH = 8
# On x86 without VNNI, onnxruntime's signed weights saturate unless they are kept to 7 bits.
_UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
PEERS = {
    "quantize_static, defaults": {},
    "quantize_static, per channel, 7-bit weights": {**_UNSIGNED, "reduce_range": True},
    "quantize_static, per channel, unsigned weights": {**_UNSIGNED, "weight_type": quantization.QuantType.QUInt8},
}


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


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self._batches = iter(images.split(BATCH))

    def get_next(self) -> dict | None:
        batch = next(self._batches, None)
        return None if batch is None else {"x": batch.numpy()}


def write_models(model: nn.Module, calibration: Tensor, folder: Path) -> dict[str, Path]:
    paths = {name: folder / f"{index}.onnx" for index, name in enumerate(("float", "qpass", *PEERS))}
    torch.onnx.export(
        model,
        (calibration[:2],),
        paths["float"],
        input_names=["x"],
        dynamic_shapes=({0: "batch"},),
        opset_version=21,
        external_data=False,
        verbose=False,
    )
    quantized = qpass.quantize(model, "w8a8-static", calibration=calibration.split(BATCH), target="onnx")
    qpass.export_onnx(quantized, paths["qpass"])
    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(paths["float"], prepared, skip_symbolic_shape=True)
    for name, settings in PEERS.items():
        quantization.quantize_static(prepared, paths[name], _Reader(calibration), **settings)
    return paths


def runner(path: Path, threads: int) -> Callable[[Tensor], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or a session's idle threads would take the cores from the one that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0])


def median_milliseconds(runners: dict[str, Callable[[Tensor], Tensor]], images: Tensor, rounds: int) -> dict:
    """The models take turns, so that a change in the machine's speed falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            run(images)  # Brings its weights back into the cache.
            start = time.perf_counter()
            run(images)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a pretrained model of timm")
    parser.add_argument("--calibration", type=int, default=32, help="crops to calibrate on")
    parser.add_argument("--test", type=int, default=128, help="crops to score")
    parser.add_argument("--swap", action="store_true", help="calibrate on the test photos, and test on the others")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6, help="timed runs at batch 8; batch 1 gets five times as many")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    model = timm.create_model(arguments.model, pretrained=True).eval()
    calibration = crops(PHOTOS[arguments.swap :: 2], arguments.calibration, model.pretrained_cfg, seed=0)
    test = crops(PHOTOS[1 - arguments.swap :: 2], arguments.test, model.pretrained_cfg, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(model, calibration, Path(folder))
        sizes = {name: path.stat().st_size for name, path in paths.items()}
        runners = {name: runner(path, arguments.threads) for name, path in paths.items()}
    logits = {name: torch.cat([run(batch) for batch in test.split(BATCH)]) for name, run in runners.items()}
    alone = median_milliseconds(runners, test[:1], 5 * arguments.rounds)
    batched = median_milliseconds(runners, test[:BATCH], arguments.rounds)

    print(
        f"{arguments.model}; onnxruntime {onnxruntime.__version__}; {platform.machine()}, {arguments.threads} threads"
    )
    print(f"\n| model | logit error | same top-1, of {len(test)} | batch 1, ms | batch {BATCH}, ms | MB |")
    print("| --- " * 6 + "|")
    for name, own in logits.items():
        error = (own - logits["float"]).norm() / logits["float"].norm()
        agreed = (own.argmax(-1) == logits["float"].argmax(-1)).sum()
        print(
            f"| {name} | {error:.4f} | {agreed} | {alone[name]:.2f} | {batched[name]:.1f} | {sizes[name] / 1e6:.1f} |"
        )


if __name__ == "__main__":
    main()
