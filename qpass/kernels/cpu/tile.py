"""The tile template: a few rows of activations times a strip of tiled codes, with every sum in a register."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qpass.kernels.cpu.isa import DOTS, F32, I8, I32, Dot, call, shuffle
from qpass.numerics.packing import PANEL, STEP

HEIGHT = 6
STRIP = 64
_LINE = PANEL * STEP
# Far enough ahead to hide the latency of memory, which is what bounds a single row.
_PREFETCH_BYTES = 2048


class Strip(NamedTuple):
    """The arguments of the generated code; the pointers are to the first element of each."""

    activations: ir.Value  # [height, steps * STEP]
    codes: ir.Value  # [panels, steps, _LINE]
    sums: ir.Value  # [height, STRIP]
    height: ir.Value
    panels: ir.Value
    steps: ir.Value


@intrinsic(prefer_literal=True)
def multiply_strip(
    typing: Any, name: Any, activations: Any, codes: Any, sums: Any, height: Any, panels: Any, steps: Any
) -> Any:
    """Fill `sums` with the instruction of that name, which must be a constant. The rest is as in `Strip`."""
    dot = DOTS[name.literal_value]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        arrays = zip((activations, codes, sums), values[1:4], strict=True)
        pointers = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        emit_strip(builder, dot, Strip(*pointers, *values[4:]))

    return types.void(name, activations, codes, sums, types.int64, types.int64, types.int64), generate


def emit_strip(builder: ir.IRBuilder, dot: Dot, strip: Strip) -> None:
    """One unrolled tile for each height, as wide as the registers allow, swept across the strip."""
    index = strip.steps.type
    for height in range(1, HEIGHT + 1):
        vectors = _vectors_that_fit(dot, height)
        with builder.if_then(builder.icmp_signed("==", strip.height, index(height))):
            end, width = builder.mul(strip.panels, index(PANEL)), index(vectors * dot.outputs)
            with cgutils.for_range_slice(builder, index(0), end, width) as (column, _):
                _emit_tile(builder, dot, strip, column, height, vectors)


def _vectors_that_fit(dot: Dot, height: int) -> int:
    spare = 2  # For the broadcast activations and a product.
    fitting = [n for n in (2, 4) if (height + 1) * n + spare <= dot.registers and n * dot.outputs <= STRIP]
    return max(fitting, default=1)


def _emit_tile(builder: ir.IRBuilder, dot: Dot, strip: Strip, column: ir.Value, height: int, vectors: int) -> None:
    index = column.type
    sources = [_codes_of(builder, strip, column, vector * dot.outputs) for vector in range(vectors)]
    row_length = builder.mul(strip.steps, index(STEP))
    rows = [builder.gep(strip.activations, [builder.mul(row_length, index(row))]) for row in range(height)]
    sums = [[cgutils.alloca_once_value(builder, dot.sums(None)) for _ in sources] for _ in rows]

    def emit_step(step: ir.Value) -> None:
        line = builder.mul(step, index(_LINE))
        for source in sources[:: max(1, PANEL // dot.outputs)]:
            _prefetch(builder, builder.gep(source, [builder.add(line, index(_PREFETCH_BYTES))]))
        weights = [_load_weights(builder, dot, builder.gep(source, [line])) for source in sources]
        for row, row_sums in zip(rows, sums, strict=True):
            activations = _broadcast(builder, dot, builder.gep(row, [builder.mul(step, index(STEP))]))
            for weight, total in zip(weights, row_sums, strict=True):
                builder.store(dot.accumulate(builder, builder.load(total), weight, activations), total)

    # Two steps a turn share the address arithmetic; four measured slower.
    with cgutils.for_range_slice(builder, index(0), strip.steps, index(2)) as (step, _):
        emit_step(step)
        emit_step(builder.add(step, index(1)))

    for row, row_sums in enumerate(sums):
        for vector, total in enumerate(row_sums):
            target = builder.gep(strip.sums, [builder.add(column, index(row * STRIP + vector * dot.outputs))])
            whole = _add_parts(builder, builder.load(total), dot.outputs)
            builder.store(whole, builder.bitcast(target, whole.type.as_pointer()), align=1)


def _codes_of(builder: ir.IRBuilder, strip: Strip, column: ir.Value, further: int) -> ir.Value:
    """Where the codes of output `column + further` begin. Past the last panel it is read again, and not used."""
    index = column.type
    panel = builder.add(builder.udiv(column, index(PANEL)), index(further // PANEL))
    panel = call(builder, "llvm.smin.i64", index, panel, builder.sub(strip.panels, index(1)))
    start = builder.gep(strip.codes, [builder.mul(panel, builder.mul(strip.steps, index(_LINE)))])
    start = builder.gep(start, [builder.mul(builder.urem(column, index(PANEL)), index(STEP))])
    return builder.gep(start, [index(further % PANEL * STEP)])


def _load(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _load_weights(builder: ir.IRBuilder, dot: Dot, pointer: ir.Value) -> ir.Value:
    codes = _load(builder, pointer, ir.VectorType(I8, dot.operand.count))
    if dot.weight_bias:
        codes = builder.xor(codes, codes.type([-dot.weight_bias] * codes.type.count))
    if dot.operand.element == I8:
        return codes
    return (builder.sitofp if dot.operand.element == F32 else builder.sext)(codes, dot.operand)


def _broadcast(builder: ir.IRBuilder, dot: Dot, pointer: ir.Value) -> ir.Value:
    """Four activations, repeated for each output."""
    element = dot.operand.element
    if element == F32:
        return shuffle(builder, _load(builder, pointer, ir.VectorType(F32, STEP)), list(range(STEP)) * dot.outputs)
    # As one word, so that LLVM sees a broadcast from memory.
    word = _load(builder, pointer, ir.VectorType(ir.IntType(element.width * STEP), 1))
    return builder.bitcast(shuffle(builder, word, [0] * dot.outputs), dot.operand)


def _add_parts(builder: ir.IRBuilder, sums: ir.Value, outputs: int) -> ir.Value:
    add = builder.fadd if sums.type.element == F32 else builder.add
    while (lanes := sums.type.count) > outputs:
        sums = add(shuffle(builder, sums, list(range(0, lanes, 2))), shuffle(builder, sums, list(range(1, lanes, 2))))
    return sums


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, keep, data)
