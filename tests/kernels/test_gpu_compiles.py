"""The GPU kernels, compiled for real chips without one. Run as a script, this file prints what the compiler made."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from qpass.kernels.gpu import launch, tiles  # noqa: E402
from qpass.kernels.operands import Operands  # noqa: E402
from qpass.numerics import hadamard, packing  # noqa: E402

RTX_3090 = tiles.Chip(86, 82, 99 * 1024)
CHIPS = {chip.capability: chip for chip in (tiles.A100, tiles.H100, RTX_3090)}
POINTERS = {
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


def launches_for(chip, rows, outputs, width, dtype, rounds_input, static=False):
    padded = packing.padded(width)
    with torch.device("meta"):
        codes, per_output, per_input = torch.empty(outputs, padded).char(), torch.empty(outputs), torch.empty(width)
        vectors = per_output, per_output, per_input, per_input, torch.empty(1) if static else None
        x, out = torch.empty(rows, width, dtype=dtype), torch.empty(rows, outputs, dtype=dtype)
    site = Operands(codes, *vectors, hadamard.block_for(padded), rounds_input)
    tile = tiles.choose(rows, outputs, padded, launch.prepared_dtype(dtype, rounds_input), chip)
    return launch.launches(x, None if static else per_output.to(dtype), 0, outputs, site, out, tile)


def every_launch(chip):
    for dtype, rounds_input in ((torch.bfloat16, True), (torch.float16, False), (torch.float32, False)):
        row_counts = [min(most, 4096) for most in tiles.TABLES[launch.prepared_dtype(dtype, rounds_input)]]
        if chip is RTX_3090:  # It runs the A100's code, so only the tile that fills its shared memory is new.
            yield list(launches_for(chip, row_counts[-1], 14336, 4096, dtype, rounds_input))[-1]
            continue
        for rows in row_counts:
            yield from launches_for(chip, rows, 14336, 4096, dtype, rounds_input)
    if chip is not RTX_3090:
        # What those leave out: a static scale, no bias, two passes over a row, splits, tails, and sizes of one.
        yield from launches_for(chip, 32, 1024, 18_000, torch.float16, True, static=True)
        yield from launches_for(chip, 16, 4096, 14336, torch.bfloat16, False)
        yield from launches_for(chip, 1, 1, 1, torch.float32, True)
        yield from launches_for(chip, 2, 1, 1, torch.bfloat16, False)


def source_of(call):
    """Specialized as a launch is: on `None`, on integers that are one, and on multiples of 16."""
    signature, constants, hints = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(call.kernel.params, call.arguments, strict=True)):
        is_tensor, specializes = torch.is_tensor(value), not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (not is_tensor and specializes and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = POINTERS[value.dtype] if is_tensor else "i32"
        if is_tensor or (specializes and value % 16 == 0):
            hints[(index,)] = [["tt.divisibility", 16]]
    return ASTSource(call.kernel, signature, constants, hints)


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_all():
    for chip in CHIPS.values():
        sources = {(source := source_of(call)).hash(): (source, call) for call in every_launch(chip)}
        for source, call in sources.values():
            kernel = triton.compile(source, GPUTarget("cuda", chip.capability, 32), call.options)
            sizes = [value for value in call.arguments if isinstance(value, int)]
            yield {
                "name": kernel.name,
                "label": f"sm_{chip.capability} {kernel.name} {call.arguments[0].dtype} {sizes}",
                "capability": chip.capability,
                "integer": call.arguments[0].dtype == torch.int8,
                "warps": call.warps,
                "shared": kernel.metadata.shared,
                "spilled": spilled_bytes(kernel.asm["cubin"]),
                "ttir": kernel.asm["ttir"],
                "ptx": kernel.asm["ptx"],
            }


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    return json.loads(
        subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def narrow_products_in_addresses(ttir):
    """The lines of Triton IR that offset a pointer by something that came from a 32-bit multiplication."""
    suspects, found = set(), []
    for name, operation, rest in re.findall(r"(%[\w$.-]+) = ([\w.]+) (.*)", ttir):
        derived = suspects.intersection(re.findall(r"%[\w$.-]+", rest))
        if operation == "tt.addptr" and derived:
            found.append(rest)
        elif derived or (operation == "arith.muli" and re.search(r"[ x]i32\b", rest)):
            suspects.add(name)
    return found


def check_it_fits(kernel):
    assert kernel["shared"] <= CHIPS[kernel["capability"]].shared_bytes, kernel["label"]
    assert kernel["spilled"] == 0, kernel["label"]


def check_offsets_are_64_bit(kernel):
    assert "tt.addptr" in kernel["ttir"]
    assert not narrow_products_in_addresses(kernel["ttir"]), kernel["label"]


def check_tensor_cores(kernel):
    # A `wgmma` takes four warps.
    instruction = r"wgmma\.mma_async" if kernel["capability"] == 90 and kernel["warps"] >= 4 else r"\bmma\.sync"
    types = r"s32\.s8\.s8" if kernel["integer"] else r"f32\.f16\.f16"
    assert re.search(rf"{instruction}\S*{types}", kernel["ptx"]), kernel["label"]


def test_every_configuration_compiles_as_intended(compiled):
    """One test, so that parallel workers do not each compile everything."""
    names = {"prepare_rows", "gemv", "gemm", "join_splits"}
    for capability in (80, 90):
        assert {kernel["name"] for kernel in compiled if kernel["capability"] == capability} == names
    for kernel in compiled:
        check_it_fits(kernel)
        check_offsets_are_64_bit(kernel)
        if kernel["name"] == "gemm":
            check_tensor_cores(kernel)
        if kernel["name"] == "prepare_rows":
            assert "div.rn.f32" in kernel["ptx"], kernel["label"]
            assert not re.search(r"div\.(full|approx)", kernel["ptx"]), kernel["label"]


def test_a_product_widened_too_late_would_be_noticed():
    ttir = """
        %offset = arith.muli %row, %stride : tensor<16xi32>
        %wide = arith.extsi %offset : tensor<16xi32> to tensor<16xi64>
        %address = tt.addptr %x, %wide : tensor<16x!tt.ptr<f32>>, tensor<16xi64>
    """
    assert len(narrow_products_in_addresses(ttir)) == 1


if __name__ == "__main__":
    json.dump(list(compile_all()), sys.stdout)
