"""The CPU attention step against torch's."""

import ctypes
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from qpass.kernels.cpu.attention import Job, worker


def job_of(query, key, value, mask, out, is_causal=False, scale=0.25, threads=1):
    (batch, heads, queries, head_size), (_, key_heads, keys, value_size) = query.shape, value.shape
    tensors = query, key, value, None if mask is None else mask.expand(batch, heads, queries, keys), out
    job = Job(
        0,
        threads,
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(batch, heads, key_heads, queries, keys, head_size, value_size),
        *(stride for tensor in tensors for stride in ((0, 0, 0) if tensor is None else tensor.stride()[:3])),
        is_causal,
        *struct.unpack("i", struct.pack("f", scale)),
        query.dtype is torch.bfloat16,
        mask is not None and mask.dtype is torch.bool,
    )
    return (ctypes.c_int64 * len(job))(*job)


def attend(query, key, value, mask=None, is_causal=False, threads=1, callers=1, form=None):
    batch, heads, queries, _ = query.shape
    padded = query.new_full((batch, queries, heads, value.shape[-1] + 1), math.nan).transpose(1, 2)
    job = job_of(query, key, value, mask, padded[..., :-1], is_causal, threads=threads)
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker(form).address)
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(work, [job] * callers))
    assert padded[..., -1].isnan().all()
    return padded[..., :-1]


def expected(query, key, value, mask=None, is_causal=False):
    added = torch.zeros(query.shape[2], key.shape[2])
    if mask is not None:
        added = added + (torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask)
    if is_causal:
        added = added + torch.full(added.shape[-2:], -math.inf).triu(1)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), added, scale=0.25)


def check(query, key, value, mask=None, is_causal=False, **how):
    result, wanted = attend(query, key, value, mask, is_causal, **how), expected(query, key, value, mask, is_causal)
    rounding = 2**-8 if query.dtype is torch.bfloat16 else 1e-5
    torch.testing.assert_close(result.float(), wanted, rtol=rounding, atol=2e-5, equal_nan=True)


def inputs(batch, heads, key_heads, queries, keys, size, value_size=None, dtype=torch.float32):
    torch.manual_seed(0)
    query = torch.randn(batch, queries, heads, size, dtype=dtype).transpose(1, 2)
    key = torch.randn(batch, key_heads, keys + 3, size, dtype=dtype)[:, :, :keys]
    value = torch.randn(batch, keys, key_heads, size if value_size is None else value_size, dtype=dtype)
    return query, key, value.transpose(1, 2)


def mask_of(pattern, kind, shape, dtype):
    places = torch.arange(shape[-1])
    low, high = torch.randint(shape[-1] + 1, (2, *shape[:-1], 1))
    live = {"span": (places >= low) & (places < high), "gap": (places < low) | (places >= high)}
    live = live.get(pattern, torch.rand(shape) < 0.5)
    if kind == "bool":
        return live
    kept = torch.randn(shape, dtype=dtype) if kind == "bias" else torch.zeros(shape, dtype=dtype)
    return kept.masked_fill(~live, torch.finfo(dtype).min if kind == "lowest" else -math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [8, 16, 20, 64, 80, 96, 128, 256])
@pytest.mark.parametrize(("queries", "is_causal"), [(1, False), (150, False), (150, True)])
def test_equals_torch(dtype, size, queries, is_causal):
    check(*inputs(2, 6, 2, queries, 171, size, dtype=dtype), is_causal=is_causal)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data())
def test_any_shape_and_mask_equal_torch(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    batch, key_heads, dtype = pick(1, 2), pick(1, 3), pick(torch.float32, torch.bfloat16)
    heads, queries = key_heads * pick(1, 2, 3, 4, 7, 33), pick(1, 1, 2, 5, 17, 70)
    keys, sizes = pick(1, 2, 31, 33, 133, 300, 520), pick((16, 16), (32, 48), (64, 16), (24, 8), (1, 3), (16, 21))
    tensors = inputs(batch, heads, key_heads, queries, keys, *sizes, dtype)
    shape = pick(1, batch), pick(1, heads), pick(1, queries), keys
    kind = pick(None, "bool", "infinite", "lowest", "bias")
    mask = kind and mask_of(pick("span", "gap", "scattered"), kind, shape, dtype)
    check(*tensors, mask, pick(False, True), threads=pick(1, 2, 5), callers=pick(1, 2))


@pytest.mark.parametrize("empty", range(6))
@pytest.mark.parametrize("queries", [1, 40])
def test_any_size_may_be_zero(empty, queries):
    batch, heads, *rest = (0 if index == empty else size for index, size in enumerate((2, 4, queries, 9, 16, 16)))
    check(*inputs(batch, heads, 2, *rest))


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_outside_the_mask_are_never_read(queries):
    query, key, value = inputs(1, 4, 2, queries, 900, 32)
    places = torch.arange(900)
    mask = (places >= 37) & (places < 100) | (places >= 500) & (places < 611)
    wanted = expected(query, key, value, mask)
    for tensor in (key, value):
        tensor[:, :, :37] = tensor[:, :, 250:350] = tensor[:, :, 611:] = math.nan
    torch.testing.assert_close(attend(query, key, value, mask), wanted)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_nan_reaches_only_its_own_rows(queries, threads):
    query, key, value = inputs(1, 4, 2, queries, 400, 32)
    query[0, 0, 0, 0] = key[0, 1, 7, 0] = math.nan
    check(query, key, value, threads=threads)


@pytest.mark.parametrize("queries", [1, 40])
def test_tensors_may_be_broadcast(queries):
    query, key, value = inputs(2, 4, 2, queries, 50, 32)
    check(query[:1, :1].expand_as(query), key[:1].expand_as(key), value[:, :, :1].expand_as(value))


@pytest.mark.parametrize(("key_heads", "queries"), [(1, 1), (3, 1), (1, 5), (3, 200)])
@pytest.mark.parametrize("threads", [2, 7, 10**6])
def test_the_result_is_the_same_whoever_takes_the_parts(key_heads, queries, threads):
    tensors = inputs(1, 6, key_heads, queries, 2000, 64)
    check(*tensors, threads=threads)
    alone = attend(*tensors, threads=threads)
    assert all(torch.equal(attend(*tensors, threads=threads, callers=callers), alone) for callers in (2, 3, 4))


@pytest.mark.parametrize("form", ["avx512_float", "portable_float"])
def test_other_vector_widths(form):
    """These use no instruction of their own, so LLVM fits them to any machine."""
    for queries, dtype in ((1, torch.float32), (1, torch.bfloat16), (45, torch.float32)):
        mask = mask_of("gap", "bool", (2, 1, queries, 301), dtype)
        check(*inputs(2, 7, 1, queries, 301, 48, dtype=dtype), mask, form=form, threads=3)
