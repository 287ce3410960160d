"""Instructions that Triton's language lacks. Its interpreter runs no assembly, so each has a plain form too."""

import triton
import triton.language as tl
from triton.language.extra import cuda

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A half whose bits are a code is the subnormal `code * 2^-24`, so one multiply-add makes two levels, this much too
# small. No larger factor would leave a step of 16 finite.
HALF_LEVEL = tl.constexpr(2.0**-13)
_NIBBLES_TO_HALVES = tl.constexpr("""{
    .reg .b32 upper, a, b, c, d, low_step, high_step, origin;
    mov.b32 low_step, {$9, $9};
    mov.b32 high_step, {$10, $10};
    mov.b32 origin, {$11, $11};
    shr.u32 upper, $8, 8;
    and.b32 a, $8, 0x000f000f;
    and.b32 b, $8, 0x00f000f0;
    and.b32 c, upper, 0x000f000f;
    and.b32 d, upper, 0x00f000f0;
    fma.rn.f16x2 a, a, low_step, origin;
    fma.rn.f16x2 b, b, high_step, origin;
    fma.rn.f16x2 c, c, low_step, origin;
    fma.rn.f16x2 d, d, high_step, origin;
    mov.b32 {$0, $4}, a;
    mov.b32 {$1, $5}, b;
    mov.b32 {$2, $6}, c;
    mov.b32 {$3, $7}, d;
}""")
_PREFETCH_SPAN = tl.constexpr("""{
    .reg .pred any;
    setp.gt.s32 any, $2, 0;
    @any cp.async.bulk.prefetch.L2.global [$1], $2; // $0
}""")


@triton.jit
def half_levels(eights: tl.tensor, step: tl.tensor, origin: tl.tensor) -> list[tl.tensor]:
    """The levels of the eight 4-bit codes in each int32, times `HALF_LEVEL`, exactly, in float16."""
    if _INTERPRETED:
        codes = [eights >> shift & 15 for shift in (0, 4, 8, 12, 16, 20, 24, 28)]
        levels = [((code * step - origin) * HALF_LEVEL).to(tl.float16) for code in codes]
    else:
        factor = step.to(tl.float16) * (HALF_LEVEL * 2**24)
        arguments = [eights, factor, factor * (1 / 16), origin.to(tl.float16) * -HALF_LEVEL]
        levels = tl.inline_asm_elementwise(
            _NIBBLES_TO_HALVES, "=h,=h,=h,=h,=h,=h,=h,=h,r,h,h,h", arguments, (tl.float16,) * 8, True, 1
        )
    return levels


@triton.jit
def divide(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`div_rn` for many values a divisor, where no quotient is near overflow: its fast path, with one reciprocal."""
    if _INTERPRETED:  # Its `fma` rounds twice.
        quotient = tl.div_rn(values, divisor)
    else:
        reciprocal = tl.div_rn(1.0, divisor)
        estimate = values * reciprocal
        quotient = tl.fma(tl.fma(estimate, -divisor, values), reciprocal, estimate)
    return quotient


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start to bring sectors into the L2 cache. Unlike a load, this is safe while an earlier kernel may write them."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def prefetch_spans(addresses: tl.tensor, sizes: tl.tensor) -> None:
    """`prefetch` through Hopper's copy engine. Addresses and sizes are multiples of 16 bytes, and a size may be 0."""
    if not _INTERPRETED:
        tl.inline_asm_elementwise(_PREFETCH_SPAN, "=r,l,r", [addresses, sizes], tl.int32, False, 1)


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr) -> None:
    """The next kernel may start now, and run up to its `wait_for_previous`."""
    if OVERLAPS and not _INTERPRETED:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAPS: tl.constexpr) -> None:
    """In a launch that overlaps the one before it, nothing may be loaded or stored before this."""
    if OVERLAPS and not _INTERPRETED:
        cuda.gdc_wait()
