"""Attention's generated code as functions inside the worker. Called by address, each is compiled only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qpass.kernels.cpu import attention_rows as rows
from qpass.kernels.cpu import attention_tiles as tiles
from qpass.kernels.cpu.isa import DOTS
from qpass.kernels.cpu.vectors import I64


class Routines(NamedTuple):
    """The rows in a tile, the lanes that its sizes must be multiples of, and addresses for `call_at`."""

    width: int
    lanes: int
    score: int
    softmax: int
    add_values: int
    copy: int
    transpose: int
    scan: int
    bias: int


def _define(module: ir.Module, emit: Callable[..., None], fields: Any, addresses: int, *options: object) -> ir.Value:
    """The address of a function of `fields`, of which the first `addresses` become pointers."""
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
    function = ir.Function(module, signature, module.get_unique_name(emit.__name__))
    function.linkage = "internal"
    # The loops are unrolled as far as pays. LLVM would go further, and take seconds over it.
    function.attributes.add("optsize")
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    words = [builder.load(cgutils.gep(builder, function.args[0], index)) for index in range(len(fields._fields))]
    pointers = [builder.inttoptr(word, cgutils.voidptr_t) for word in words[:addresses]]
    emit(builder, fields(*pointers, *words[addresses:]), *options)
    builder.ret_void()
    return function.ptrtoint(I64)


@intrinsic(prefer_literal=True)
def all_routines(typing: Any, form: Any) -> Any:
    """Of a float form: those for wide tiles, for narrow tiles of float32, and for narrow tiles of bfloat16."""
    lanes = DOTS[form.literal_value].outputs
    width = 2 * lanes
    result = types.UniTuple(types.NamedUniTuple(types.int64, len(Routines._fields), Routines), 3)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        module = builder.module
        wide = Routines(
            width=I64(width),
            lanes=I64(1),
            score=_define(module, tiles.emit_wide, tiles.Product, 5, width, False),
            softmax=_define(module, tiles.emit_softmax, tiles.Softmax, 6, width, width),
            add_values=_define(module, tiles.emit_wide, tiles.Product, 5, width, True),
            copy=_define(module, rows.emit_copy, rows.Copy, 2),
            transpose=_define(module, rows.emit_transpose, rows.Transpose, 2),
            scan=_define(module, rows.emit_scan, rows.Scan, 2),
            bias=_define(module, rows.emit_bias, rows.Bias, 2),
        )
        softmax = _define(module, tiles.emit_softmax, tiles.Softmax, 6, tiles.NARROW, width)
        narrow = [
            wide._replace(
                width=I64(tiles.NARROW),
                lanes=I64(lanes),
                score=_define(module, tiles.emit_narrow, tiles.Product, 5, lanes, item, False),
                softmax=softmax,
                add_values=_define(module, tiles.emit_narrow, tiles.Product, 5, lanes, item, True),
            )
            for item in (4, 2)
        ]
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, each) for each in (wide, *narrow)])

    return result(form), generate
