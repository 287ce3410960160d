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
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

from bench.gpu_sites import random_fused, random_site  # noqa: E402
from qpass.kernels.gpu import launch, tiles  # noqa: E402
from qpass.kernels.operands import Fused  # noqa: E402
from qpass.numerics import groups  # noqa: E402

RTX_3090 = tiles.Chip(86, 82, 99 * 1024)
CHIPS = {chip.capability: chip for chip in (tiles.A100, tiles.H100, RTX_3090)}


def launches_for(chip, site, rows, outputs, dtype=torch.bfloat16, function=None):
    """The compiler reads no tensor, so these have one row of memory."""
    x, out = torch.empty(len(site.multiplier), dtype=dtype).expand(rows, -1), torch.empty(outputs, dtype=dtype)
    fused = function and random_fused(function, 1, outputs, x.shape[1], dtype)[1]
    if fused:
        parts = [part if part is None or part.ndim == 1 else part.expand(rows, -1) for part in fused[:3]]
        fused = Fused(*parts, *fused[3:])
    return list(launch.launches(x, out, 0, outputs, site, fused, out, chip, None))


def every_launch(chip):
    """Each with whether it is on a preset's fast path."""
    for name in ("w8a8", "w8a16", "w4a8", "w4a16"):
        site = random_site(name, 1, 4096)
        table = tiles.table_for(site, launch.prepared_dtype(torch.bfloat16, site.rounds_input))
        row_counts = [*(min(most, 256) for most in table), 4096] if chip is tiles.H100 else [1, 4096]
        if chip is RTX_3090:  # It runs the A100's code, so only the tile that fills its shared memory is new.
            yield launches_for(chip, site, 4096, 6144)[-1], False
        else:
            yield from ((call, True) for rows in row_counts for call in launches_for(chip, site, rows, 6144))
    if chip is RTX_3090:
        return
    # What those leave out: the other grids, two passes over a row, splits, tails, other codes, and sizes of one.
    static = random_site("w8a8", 1, 18_000)._replace(input_scale=torch.ones(1))
    wide = random_site("w4a8", 1, 96)
    wide = wide._replace(codes=torch.empty(1, 60, dtype=torch.uint8), groups=wide.groups.to(groups.WIDE), bits=5)
    for problem in (
        (static, 32, 1024, torch.float16),
        (random_site("w4a4", 1, 14336), 16, 1024),
        (random_site("w4a16", 1, 1), 1, 1, torch.float32),
        (wide, 100, 100),
    ):
        yield from ((call, False) for call in launches_for(chip, *problem))


def fused_launches(chip):
    """Like `every_launch`. Each function, and the residual in each kind of product."""
    if chip is RTX_3090:  # Wide gated rows fill its shared memory.
        yield launches_for(chip, random_site("w8a8", 1, 14336), 4096, 4096, torch.float32, "silu")[0], False
        return
    site, wide = random_site("w4a8", 1, 4096), random_site("w8a8", 1, 14336)
    yield from ((call, True) for call in launches_for(chip, site, 1, 4096, function="rms_norm"))
    yield from ((call, True) for call in launches_for(chip, wide, 16, 1024, function="silu"))
    rows, product = launches_for(chip, wide, 4096, 4096, function="gelu_tanh")
    yield from ((rows, True), (product, False))  # Hopper's spills, but only after its last multiplication.
    for function, width in (("layer_norm", 18_000), ("gelu", 96)) if chip is tiles.H100 else [("relu", 96)]:
        yield launches_for(chip, random_site("w8a16", 1, width), 2, 16, function=function)[0], False


def source_of(call, target):
    """Specialized by the very code that a launch runs."""
    backend, kernel = make_backend(target), call.kernel
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*call.arguments, **call.options)
    _, *specialization = kernel._pack_args(backend, call.options, *bound)
    return (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *specialization)


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_all():
    for chip in CHIPS.values():
        target, seen = GPUTarget("cuda", chip.capability, 32), set()
        for call, is_fast in (*every_launch(chip), *fused_launches(chip)):
            source = source_of(call, target)
            if source.hash() in seen:
                continue
            seen.add(source.hash())
            kernel = triton.compile(source, target, call.options)
            first = getattr(call.arguments[0], "base", call.arguments[0])
            sizes = [value for value in call.arguments if isinstance(value, int)]
            yield {
                "name": kernel.name,
                "label": f"sm_{chip.capability} {kernel.name} {first.dtype} {sizes}",
                "capability": chip.capability,
                "is_fast": is_fast,
                "has_sigmoid": any(part in ("silu", "gelu_tanh") for part in call.arguments if isinstance(part, str)),
                "integer": first.dtype == torch.int8,
                "overlaps": call.overlaps,
                "shared": kernel.metadata.shared,
                "spilled": spilled_bytes(kernel.asm["cubin"]),
                "ir": kernel.asm["ttgir"],
                "ptx": kernel.asm["ptx"],
            }


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    return json.loads(
        subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def narrow_products_in_addresses(ir):
    """The lines of Triton IR that offset a pointer by something that came from a 32-bit product with a stride."""
    strides = set(re.findall(r"%\w+_stride|%outputs|%c(?:2048|4096)_i32", ir))
    suspects, found = set(), []
    for name, operation, rest in re.findall(r"(%[\w$.-]+) = ([\w.]+) (.*)", ir):
        operands = set(re.findall(r"%[\w$.-]+", rest))
        if (operation == "tt.splat" and operands & strides) or re.match(r"dense<(2048|4096)>", rest):
            strides.add(name)
        elif operation == "tt.addptr" and operands & suspects:
            found.append(rest)
        elif operands & suspects or (
            operation == "arith.muli" and operands & strides and re.search(r"[ x]i32\b", rest)
        ):
            suspects.add(name)
    return found


def check_it_fits(kernel):
    assert kernel["shared"] <= CHIPS[kernel["capability"]].shared_bytes, kernel["label"]
    assert not (kernel["is_fast"] and kernel["spilled"]), kernel["label"]


def check_offsets_are_64_bit(kernel):
    assert "tt.addptr" in kernel["ir"]
    assert not narrow_products_in_addresses(kernel["ir"]), kernel["label"]


def check_it_waits_before_it_touches_memory(kernel):
    before, waits, _ = kernel["ptx"].partition("griddepcontrol.wait")
    assert bool(waits) == kernel["overlaps"], kernel["label"]
    assert not (waits and re.search(r"\b(ld|st|atom)\.global|cp\.async\.(c[ag]|bulk\.tensor)", before)), kernel["label"]


def check_tensor_cores(kernel):
    instruction = r"wgmma\.mma_async" if kernel["capability"] == 90 else r"\bmma\.sync"
    types = r"s32\.s8\.s8" if kernel["integer"] else r"f32\.f16\.f16"
    assert re.search(rf"{instruction}\S*{types}", kernel["ptx"]), kernel["label"]


def check_levels_stay_in_registers(kernel):
    """From the first widened code to the last product, nothing is written to shared memory but by a copy."""
    widening = re.search(r"(252645135|0x000f000f).*wgmma\.mma_async", kernel["ptx"], re.DOTALL)
    assert not (widening and re.search(r"stmatrix|st\.shared\S*\.v4", widening[0])), kernel["label"]


def test_every_configuration_compiles_as_intended(compiled):
    """One test, so that parallel workers do not each compile everything."""
    for capability, more in ((80, set()), (90, {"widen", "persistent_gemm"})):
        names = {kernel["name"] for kernel in compiled if kernel["capability"] == capability}
        assert names == {"prepare_rows", "gemm", *more}
    for kernel in compiled:
        check_it_fits(kernel)
        check_offsets_are_64_bit(kernel)
        check_it_waits_before_it_touches_memory(kernel)
        if kernel["is_fast"] and kernel["name"].endswith("gemm"):
            check_tensor_cores(kernel)
            check_levels_stay_in_registers(kernel)
        if kernel["name"] == "prepare_rows" and not kernel["has_sigmoid"]:
            assert not re.search(r"(div|rcp)\.(full|approx)", kernel["ptx"]), kernel["label"]


def test_a_product_widened_too_late_would_be_noticed():
    ttir = """
        %offset = arith.muli %row, %row_stride : tensor<16xi32>
        %wide = arith.extsi %offset : tensor<16xi32> to tensor<16xi64>
        %address = tt.addptr %x, %wide : tensor<16x!tt.ptr<f32>>, tensor<16xi64>
    """
    assert len(narrow_products_in_addresses(ttir)) == 1


if __name__ == "__main__":
    json.dump(list(compile_all()), sys.stdout)
