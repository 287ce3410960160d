"""A language model in onnxruntime: its KL on WikiText-2, and its speed in onnxruntime-genai. Heads are quantized."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai as genai
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import qpass
from bench import models, onnx_runs, rows
from bench.accuracy import read_windows
from bench.jobs import DECODE_STEPS, PROMPT_TOKENS


def with_qpass(name: str, windows: list[Tensor], path: Path, preset: str, data: bool = True, **options: bool) -> None:
    model = qpass.quantize(models.pretrained(name), preset, calibration=windows if data else None, target="onnx")
    print(qpass.export_onnx(model, path, **options))


def with_builder(name: str, windows: list[Tensor], path: Path, precision: str, options: tuple[str, ...] = ()) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", name, "-p", precision, "-e", "cpu"]
    places = ["-o", str(path.parent), "-c", str(path.parent / "cache")]
    subprocess.run([*command, *places, "--extra_options", "hf_token=false", *options], check=True, stdout=sys.stderr)
    shutil.rmtree(path.parent / "cache", ignore_errors=True)


def with_quantize_dynamic(name: str, windows: list[Tensor], path: Path) -> None:
    """On the builder's graph, with its fused attention. A shared head is a transpose, which it would leave in float."""
    with_builder(name, windows, path, "fp32", ("shared_embeddings=false",))
    model, untyped = onnx.load(path), {"DefaultTensorType": onnx.TensorProto.FLOAT}
    path.with_name(f"{path.name}.data").unlink()
    quantization.quantize_dynamic(model, path, use_external_data_format=True, extra_options=untyped)


FLOAT, INT8_PEER, INT4_PEER = "float32", "quantize_dynamic", "genai builder, int4"
# Each with the peer that its speed is held against.
ROWS: dict[str, tuple[Callable[[str, list[Tensor], Path], None], str]] = {
    FLOAT: (partial(with_builder, precision="fp32"), FLOAT),
    INT8_PEER: (with_quantize_dynamic, INT8_PEER),
    "qpass w8a8, no data": (partial(with_qpass, preset="w8a8", data=False), INT8_PEER),
    "qpass w8a8, calibrated": (partial(with_qpass, preset="w8a8"), INT8_PEER),
    "qpass w8a8-static": (partial(with_qpass, preset="w8a8-static"), INT8_PEER),
    "qpass w8a8, standard only": (partial(with_qpass, preset="w8a8", data=False, standard_only=True), INT8_PEER),
    "qpass w8a16, no data": (partial(with_qpass, preset="w8a16", data=False), FLOAT),
    INT4_PEER: (partial(with_builder, precision="int4"), INT4_PEER),
    "qpass w4a8, no data": (partial(with_qpass, preset="w4a8", data=False), INT4_PEER),
    "qpass w4a8, calibrated": (partial(with_qpass, preset="w4a8"), INT4_PEER),
    "qpass w4a16, no data": (partial(with_qpass, preset="w4a16", data=False), FLOAT),
}


class Logits(nn.Module):
    """Every position's, from an empty cache."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.session = onnx_runs.session(path)
        sizes = json.loads(path.with_name("genai_config.json").read_text())["model"]["decoder"]
        empty = np.zeros((1, sizes["num_key_value_heads"], 0, sizes["head_size"]), np.float32)
        self.past = {value.name: empty for value in self.session.get_inputs() if value.name.startswith("past")}

    def forward(self, input_ids: Tensor) -> Tensor:
        inputs = {"input_ids": input_ids.numpy(), "attention_mask": torch.ones_like(input_ids).numpy()}
        return torch.from_numpy(self.session.run(["logits"], inputs | self.past)[0])


class Client:
    def __init__(self, path: Path, tokens: Tensor) -> None:
        config = genai.Config(str(path.parent))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": onnx_runs.THREADS}}}})
        )
        self.model, self.tokens = genai.Model(config), tokens.flatten().numpy()

    def prefill_seconds(self) -> float:
        return onnx_runs.seconds_of(partial(self._generator(len(self.tokens) + 1).append_tokens, self.tokens))

    def decode_seconds(self) -> float:
        generator = self._generator(PROMPT_TOKENS + DECODE_STEPS + 1)
        generator.append_tokens(self.tokens[:PROMPT_TOKENS])
        generator.generate_next_token()  # From the prompt's logits.
        return onnx_runs.seconds_of(lambda: [generator.generate_next_token() for _ in range(DECODE_STEPS)])

    def _generator(self, length: int) -> genai.Generator:
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
        return genai.Generator(self.model, parameters)


def main() -> None:
    parser = onnx_runs.parser(__spec__.name, __doc__, ROWS, models.SMOLLM)
    parser.add_argument("--test-windows", type=rows.positive, default=16)
    options = parser.parse_args()
    calibration = read_windows(options.data / "wikitext2-valid.txt", options.model, 32)
    test = read_windows(options.data / "wikitext2-test.txt", options.model, options.test_windows)
    chosen = rows.chosen(ROWS, options.only)
    names = [name for name in ROWS if name in chosen or name in (ROWS[other][1] for other in chosen)]
    with onnx_runs.builder(options) as built:
        paths = {name: built(name, partial(ROWS[name][0], options.model, calibration)) for name in names}
        clients = {name: Client(path, test[0]) for name, path in paths.items()}
        decode = onnx_runs.in_turns({name: client.decode_seconds for name, client in clients.items()}, options.rounds)
        prefill = onnx_runs.in_turns({name: client.prefill_seconds for name, client in clients.items()}, 3)
        del clients
        print(
            "| | KL | MB | decode, tokens/s | over its peer | prefill, tokens/s | over its peer |",
            "| --- " * 7 + "|",
            sep="\n",
        )
        reference = models.pretrained(options.model)
        for name, path in paths.items():
            kl, peer = qpass.evaluate(Logits(path), reference=reference, data=test).kl, ROWS[name][1]
            print(
                f"| {name} | {kl:.4f} | {onnx_runs.megabytes(path):.0f} "
                f"| {DECODE_STEPS / decode[name]:.0f} | {decode[peer] / decode[name]:.2f} "
                f"| {test[0].numel() / prefill[name]:.0f} | {prefill[peer] / prefill[name]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
