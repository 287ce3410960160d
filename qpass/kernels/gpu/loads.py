"""Reading the two sides of a product."""

import triton
import triton.language as tl


@triton.jit
def load_channels(starts: tl.tensor, channel: tl.tensor, PADDED: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Channels of the rows at `starts`. Those past the end read as zero; there are none if `SPAN` divides the width."""
    return tl.load(starts + channel) if PADDED % SPAN == 0 else tl.load(starts + channel, channel < PADDED, 0)


@triton.jit
def widened(codes: tl.tensor) -> tl.tensor:
    """int8 codes as float16, exactly, without the slow conversion instruction.

    The float16 with bits `0x6400 + byte` is `1024 + byte`, and flipping a code's sign bit adds 128 to it.
    """
    bits = codes.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
    return bits.to(tl.float16, bitcast=True) - (1024.0 + 128.0)
