"""What the twin tests cannot show: instruction sets that this machine lacks, threads, and the disk cache."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

from qpass import ops
from qpass.kernels import cpu, reference
from qpass.kernels.cpu import isa, tile, vectors
from qpass.kernels.cpu.unpack import Reader
from qpass.kernels.operands import Operands
from qpass.numerics import groups, packing

TARGETS = {
    "avx512_vnni": ("x86_64-linux-gnu", "cascadelake", "vpdpbusd", "zmm"),
    "avx_vnni": ("x86_64-linux-gnu", "alderlake", "vpdpbusd", "ymm"),
    "avx2": ("x86_64-linux-gnu", "haswell", "vpmaddwd", "ymm"),
    "neon": ("aarch64-linux-gnu", "neoverse-n1", "sdot", ".4s"),
    "avx512_float": ("x86_64-linux-gnu", "skylake-avx512", "vfmadd", "zmm"),
    "portable_float": ("aarch64-linux-gnu", "generic", "fmla", ".4s"),
}


def site_of(codes, rounds_input=True):
    outputs, width = codes.shape
    floats = torch.ones(outputs), None, None, torch.ones(width)
    return ops.laid_out(Operands(codes.to(torch.int8), *floats, input_bits=8 * rounds_input))


def grouped_site_of(codes, words, bits, group_size, rounds_input=True):
    floats = torch.ones(len(codes)), None, None, torch.ones(codes.shape[1])
    site = Operands(packing.pack(codes, bits), *floats, groups=words, bits=bits, group_size=group_size)
    return ops.laid_out(site._replace(input_bits=8 * rounds_input))


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("bits", "word_bytes"), [(8, 0), (4, 1)])
def test_each_form_compiles_to_its_instruction(name, bits, word_bytes):
    triple, processor, instruction, register = TARGETS[name]
    if name == "avx2" and word_bytes:
        instruction = "vpmaddubsw"
    signature = ir.FunctionType(ir.VoidType(), [vectors.I64] * len(tile.Strip._fields))
    module = ir.Module()
    function = ir.Function(module, signature, "strip")
    builder = ir.IRBuilder(function.append_basic_block())
    tile.emit_strip(builder, Reader.of(name, bits, word_bytes), tile.Strip(*function.args))
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor)
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert sum(instruction in line and register in line for line in assembly.splitlines()) >= tile.HEIGHT * 2


def emulated(dot):
    """The form with its instruction spelled out as its maker's manual defines it, so that any machine can run it."""

    def define(function):
        builder, (sums, weights, activations) = ir.IRBuilder(function.append_basic_block()), function.args
        wide = ir.VectorType(vectors.I32, weights.type.count)
        widen_weights = builder.zext if dot.weight_bias else builder.sext
        products = builder.mul(widen_weights(weights, wide), builder.sext(activations, wide))
        for lane in range(4):
            sums = builder.add(sums, vectors.shuffle(builder, products, range(lane, wide.count, 4)))
        builder.ret(sums)

    def accumulate(builder, sums, weights, activations):
        result = vectors.call(builder, "instruction", sums.type, sums, weights, activations)
        if result.callee.is_declaration:
            result.callee.linkage = "internal"
            result.callee.attributes.add("noinline")  # Unrolled in every tile, it takes long to compile.
            define(result.callee)
        return result

    # The float form uses no instruction of its own, so LLVM splits its vectors to fit.
    instruction = accumulate if dot.rounds_input else dot.accumulate
    return dataclasses.replace(dot, name=f"emulated_{dot.name}", accumulate=instruction, pinned="")


@pytest.fixture(params=["avx512_vnni", "avx_vnni", "neon", "avx512_float"])
def dot(request, monkeypatch):
    form = emulated(isa.DOTS[request.param])
    monkeypatch.setitem(isa.DOTS, form.name, form)
    return form


def test_each_form_is_exact_in_emulation(dot):
    codes = torch.randint(-128, 128, (150, 208))
    for rows in range(1, 15):
        x = torch.randint(-127, 128, (rows, 208))
        x[:, 0] = 127
        result = cpu.linear(x.float(), None, 5, 141, site_of(codes, dot.rounds_input), form=dot.name)
        assert torch.equal(result.long(), x @ codes[5:141].T)
    if dot.rounds_input:
        widest = site_of(torch.full((1, 2**17), 127))
        result = cpu.linear(torch.full((1, 2**17), -127.0), None, 0, 1, widest, form=dot.name)
        assert result.item() == -127 * 127 * 2**17


@pytest.mark.parametrize("bits", [3, 4])
def test_each_form_is_exact_on_groups_in_emulation(dot, bits):
    words = torch.randint(256, (150, 4)).to(groups.NARROW)
    step, origin = (part.repeat_interleave(64, -1)[:, :224] for part in groups.decode(words, bits))
    codes = torch.randint(2**bits, (150, 224)).clamp(-((128 - origin) // step), (127 + origin) // step)
    site = grouped_site_of(codes, words, bits, 64, dot.rounds_input)
    for rows in (*range(1, 15), 50):
        x = torch.randint(-127, 128, (rows, 224))
        x[:, 0] = 127
        result = cpu.linear(x.float(), None, 5, 141, site, form=dot.name)
        assert torch.equal(result.long(), x @ (codes * step - origin)[5:141].T)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize("rows", [1, 50, 100, 1000])
@pytest.mark.parametrize("form", [cpu.BEST[True], "portable"])
@pytest.mark.parametrize("grouped", [False, True])
def test_any_thread_count_gives_the_same(threads, rows, form, grouped):
    site, x = site_of(torch.randint(-127, 128, (700, 160))), torch.randn(rows, 160)
    if grouped:
        site = grouped_site_of(torch.randint(16, (700, 160)), torch.randint(128, (700, 3)).to(groups.NARROW), 4, 64)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        result = cpu.linear(x, None, 0, 700, site, form=form)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(result, reference.linear(x, None, 0, 700, site))


def test_calls_from_several_python_threads():
    site, inputs = site_of(torch.randint(-127, 128, (256, 256))), torch.randn(32, 7, 256)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: cpu.linear(x, None, 0, 256, site), inputs))
    assert torch.equal(torch.stack(results), reference.linear(inputs, None, 0, 256, site))


def test_a_second_process_loads_the_kernel_from_disk(tmp_path):
    script = (
        "from qpass.kernels.cpu import BEST, native, product;"
        "print(product.worker().cache_hits + native.routine('strip', BEST[True], 8, 0).cache_hits)"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert [int(count) for count in hits] == [0, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_before_the_kernels_are_loaded():
    script = """
import os, signal, sys, torch
from qpass import ops
from qpass.kernels.operands import Operands
torch.set_num_threads(2)
site = ops.laid_out(Operands(torch.ones(512, 256, dtype=torch.int8), torch.ones(512), None, None, torch.ones(256)))
torch.ones(2**22).exp()  # Starts OpenMP's threads.
assert "numba" not in sys.modules
if not (child := os.fork()):
    signal.alarm(120)
    os._exit(round(ops.linear(torch.ones(5, 256), None, 0, 512, site)[0, 0].item()) != 256)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
