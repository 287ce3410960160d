"""Every kernel that this machine can run, held to its torch twin."""

import dataclasses
import functools
import importlib.util

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpass import ops
from qpass.kernels import cpu, reference
from qpass.kernels.cpu import isa
from qpass.kernels.operands import Operands
from qpass.numerics import groups, hadamard, int8, packing


@dataclasses.dataclass
class Kernel:
    run: object
    rounds_input: bool
    device: str = "cpu"
    lay_out: object = ops.laid_out

    def __call__(self, x, bias, start, stop, site):
        site = self.lay_out(site.to(self.device))
        return self.run(x.to(self.device), None if bias is None else bias.to(self.device), start, stop, site).cpu()


KERNELS = {
    f"cpu-{dot.name}": Kernel(functools.partial(cpu.linear, form=dot.name), dot.rounds_input) for dot in isa.runnable()
}
if importlib.util.find_spec("triton"):
    from qpass.kernels import gpu

    for name, rounds in (("gpu-integer", True), ("gpu-float", False)):
        KERNELS[name] = Kernel(gpu.linear, rounds, "cuda" if torch.cuda.is_available() else "cpu", lambda plain: plain)

every_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
INTEGER = {name: kernel for name, kernel in KERNELS.items() if kernel.rounds_input}
integer_kernels = pytest.mark.parametrize("kernel", INTEGER.values(), ids=INTEGER)
FLOAT = {name: kernel for name, kernel in KERNELS.items() if not kernel.rounds_input}
float_kernels = pytest.mark.parametrize("kernel", FLOAT.values(), ids=FLOAT)


def random_site(outputs, width, rounds_input, rotated=True, static=False):
    """Its transform is exact on small integers, so that both sides round the very same values."""
    padded = packing.padded(width)
    return Operands(
        codes=torch.randint(-127, 128, (outputs, padded), dtype=torch.int8),
        scale=torch.rand(outputs) / 100 + 0.001,
        offset=torch.randn(outputs),
        shift=torch.randint(-2, 3, (width,)).float(),
        multiplier=hadamard.random_signs(width) * 2.0 ** torch.randint(-2, 1, (width,)),
        input_scale=torch.tensor([0.77]) if static and rounds_input else None,
        block=hadamard.block_for(padded) if rotated else 1,
        input_bits=8 * rounds_input,
    )


def plain_site(codes):
    outputs, width = codes.shape
    zeros = torch.zeros(outputs), torch.zeros(width)
    return Operands(codes, torch.ones(outputs), *zeros, torch.ones(width))


def small_integers(*shape):
    return torch.randint(-20, 21, shape).float()


def assert_matches_twin(kernel, x, bias, start, stop, site):
    expected = reference.linear(x, bias, start, stop, site)
    # One rounding of the output, and float32's error in the epilogue or, for float activations, in the sum.
    precision = torch.finfo(x.dtype).eps + (2e-6 if kernel.rounds_input else 1e-5)
    largest = expected.float().abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(kernel(x, bias, start, stop, site), expected, rtol=0, atol=precision * largest)


@every_kernel
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 15, 16, 17, 33, 130, 1100])
def test_row_counts(kernel, rows):
    site = random_site(80, 192, kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(rows, 192), torch.randn(80), 0, 80, site)


@every_kernel
@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 150), st.integers(0, 40), st.booleans(), st.booleans())
def test_any_shape_and_range(kernel, rows, width, outputs, start, rotated, static):
    site = random_site(start + outputs + 3, width, kernel.rounds_input, rotated, static)
    assert_matches_twin(kernel, small_integers(rows, width), None, start, start + outputs, site)


@every_kernel
@pytest.mark.parametrize("width", [1, 100, 576, 960, 1536, 13696, 18000, int8.MAX_WIDTH])
@pytest.mark.parametrize("leading", [(1,), (2, 3)])
def test_real_widths(kernel, width, leading):
    site = random_site(24, width, kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(*leading, width), None, 0, 24, site)


@every_kernel
def test_an_empty_range(kernel):
    assert_matches_twin(kernel, small_integers(3, 32), None, 5, 5, random_site(16, 32, kernel.rounds_input))


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 33])
def test_half_precision(kernel, dtype, rows):
    site = random_site(70, 96, kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(rows, 96).to(dtype), torch.randn(70).to(dtype), 0, 70, site)


@every_kernel
def test_transposed_and_sliced_input(kernel):
    site = random_site(48, 64, kernel.rounds_input)
    for x in (small_integers(64, 9).T, small_integers(18, 200)[::2, 5:133:2], small_integers(64)):
        assert_matches_twin(kernel, x, torch.randn(96)[::2], 0, 48, site)


@every_kernel
def test_float16_near_its_limit_does_not_overflow(kernel):
    site = random_site(16, 128, kernel.rounds_input)._replace(scale=torch.full((16,), 1e-7), shift=torch.zeros(128))
    x = (hadamard.random_signs(128) * 60_000).half().expand(3, -1)
    assert kernel(x, None, 0, 16, site).isfinite().all()
    assert_matches_twin(kernel, x, None, 0, 16, site)


@every_kernel
@pytest.mark.filterwarnings("ignore:invalid value encountered")  # From NumPy, under Triton's interpreter.
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(kernel, static, bad):
    site = random_site(32, 64, kernel.rounds_input, static=static)
    x = small_integers(3, 64)
    x[1, 5] = bad
    assert kernel(x, None, 0, 32, site).isfinite().sum(1).tolist() == [32, 0, 32]


@float_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_float_activations_keep_their_precision_at_any_size(kernel, dtype, rows, size):
    site = random_site(48, 1024, False)._replace(shift=torch.zeros(1024), offset=torch.zeros(48))
    assert_matches_twin(kernel, (size * torch.randn(rows, 1024)).to(dtype), None, 0, 48, site)


@integer_kernels
def test_ties_go_to_even_and_the_rest_is_clamped(kernel):
    site = plain_site(torch.eye(16, dtype=torch.int8))._replace(input_scale=torch.ones(1))
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, 127.5, -127.5, -128.5, 1e9, -1e9, 3e38, 0.49, 0.51, 0]])
    assert kernel(x, None, 0, 16, site).tolist() == [
        [0, 2, 2, 0, -2, -2, 126, 127, -128, -128, 127, -128, 127, 0, 1, 0]
    ]


@integer_kernels
def test_rounding_divides_and_does_not_multiply_by_a_reciprocal(kernel):
    step = torch.tensor([0.77])
    site = plain_site(torch.eye(256, dtype=torch.int8))._replace(input_scale=step)
    near_ties = ((torch.arange(-128, 128) + 0.5) * step)[None]
    assert not torch.equal((near_ties / step).round(), (near_ties * (1 / step)).round())
    assert_matches_twin(kernel, near_ties, None, 0, 256, site)


@integer_kernels
@pytest.mark.parametrize("rows", [1, 20])
def test_the_widest_sum_fits(kernel, rows):
    site = plain_site(torch.full((16, int8.MAX_WIDTH), -127, dtype=torch.int8))
    result = kernel(torch.full((rows, int8.MAX_WIDTH), 127.0), None, 0, 16, site)
    assert (result == -127.0 * 127 * int8.MAX_WIDTH).all()


@integer_kernels
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("weight", "activation"), [(127, 127), (-127, 127), (127, -127), (-128, -127)])
def test_extreme_codes_give_the_exact_sum(kernel, rows, weight, activation):
    site = plain_site(torch.full((16, 1024), weight, dtype=torch.int8))
    result = kernel(torch.full((rows, 1024), float(activation)), None, 0, 16, site)
    assert (result == weight * activation * 1024).all()


@integer_kernels
def test_sums_equal_integer_arithmetic(kernel):
    codes, x = torch.randint(-127, 128, (40, 512)), torch.randint(-127, 128, (19, 512))
    x[:, 0] = 127
    assert torch.equal(kernel(x.float(), None, 0, 40, plain_site(codes.to(torch.int8))).long(), x @ codes.T)


@integer_kernels
def test_a_row_ignores_its_neighbours(kernel):
    site, row = random_site(32, 128, True), torch.randn(1, 128)
    beside = kernel(torch.cat([row, 1000 * torch.randn(20, 128)]), None, 0, 32, site)
    assert torch.equal(beside[:1], kernel(row, None, 0, 32, site))


@integer_kernels
def test_a_zero_row_gives_the_bias_however_large(kernel):
    site = plain_site(torch.ones(16, 32, dtype=torch.int8))._replace(scale=torch.full((16,), 1e-9))
    bias = torch.randn(16) * 1e9
    assert torch.equal(kernel(torch.zeros(1, 32), bias, 0, 16, site)[0], bias)


def grouped_site(outputs, width, bits, group_size, word, input_bits, **options):
    """Random codes and words; with narrow words, only codes whose levels fit an int8, as rounding leaves them."""
    stored = packing.padded(width, packing.RUN)
    words = torch.randint(2**16, (outputs, -(-stored // group_size))).to(word)
    codes = torch.randint(2**bits, (outputs, stored))
    if word == groups.NARROW:
        step, origin = (part.repeat_interleave(group_size, -1)[:, :stored] for part in groups.decode(words, bits))
        codes = codes.clamp(-((128 - origin) // step), (127 + origin) // step)
    else:
        words &= ~255 | (2**bits - 1)
    site = random_site(outputs, width, input_bits > 0, **options)
    packed = packing.pack(codes, bits)
    return site._replace(codes=packed, groups=words, bits=bits, group_size=group_size, input_bits=input_bits)


@every_kernel
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 15, 16, 17, 33, 130, 600])
@pytest.mark.parametrize("group_size", [32, 64])
def test_four_bits_at_any_row_count(kernel, rows, group_size):
    site = grouped_site(80, 576, 4, group_size, groups.NARROW, 8 * kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(rows, 576), torch.randn(80), 0, 80, site)


@every_kernel
@pytest.mark.parametrize("rows", [1, 19, 50])
@pytest.mark.parametrize(
    ("bits", "word"), [*((bits, groups.NARROW) for bits in (2, 3, 4)), *((bits, groups.WIDE) for bits in range(2, 9))]
)
def test_every_bit_width_with_a_ragged_group(kernel, rows, bits, word):
    site = grouped_site(40, 200, bits, 96, word, 8 * kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(rows, 200), None, 3, 38, site)


@every_kernel
@given(
    st.integers(1, 40), st.integers(1, 300), st.integers(1, 99), st.integers(0, 40), st.integers(1, 10), st.booleans()
)
def test_any_shape_and_group(kernel, rows, width, outputs, start, runs, narrow):
    word = groups.NARROW if narrow else groups.WIDE
    site = grouped_site(start + outputs + 3, width, 4, 32 * runs, word, 8 * kernel.rounds_input)
    assert_matches_twin(kernel, small_integers(rows, width), None, start, start + outputs, site)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_site_that_is_not_centred(kernel, dtype, rows, has_bias):
    site = grouped_site(70, 1100, 4, 32, groups.NARROW, 8 * kernel.rounds_input)._replace(shift=None, offset=None)
    bias = torch.randn(70).to(dtype) if has_bias else None
    assert_matches_twin(kernel, small_integers(rows, 1100).to(dtype), bias, 0, 70, site)


@integer_kernels
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("clip", [None, 0.8])
@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (4, True), (4, False), (7, False), (8, True)])
def test_activation_grids(kernel, rows, clip, bits, symmetric):
    grid = {"input_bits": bits, "input_symmetric": symmetric, "input_clip": clip and torch.tensor([clip])}
    for site in (random_site(32, 128, True), grouped_site(32, 128, 4, 64, groups.NARROW, bits)):
        assert_matches_twin(kernel, small_integers(rows, 128), None, 0, 32, site._replace(**grid))


@integer_kernels
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("width", [1024, int8.MAX_WIDTH])
def test_extreme_packed_codes_give_the_exact_sum(kernel, rows, width):
    words = groups.encode(torch.full((16, width // 32), 16.0), torch.tensor(7.5), 4, groups.NARROW)
    site = plain_site(torch.zeros(16, width))._replace(groups=words, bits=4, group_size=32)
    site = site._replace(codes=packing.pack(torch.full((16, width), 15), 4))
    assert (kernel(torch.full((rows, width), -127.0), None, 0, 16, site) == -127.0 * 120 * width).all()
