"""The GPU's benchmarks on tiny shapes. Their clock needs a GPU, so here every call takes a made-up time."""

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu as bench
from bench.gpu_sites import random_site
from qpass.numerics import groups

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def tiny_sites(monkeypatch):
    monkeypatch.setattr(bench, "SHAPES", {"first": (16, 128), "second": (32, 128)})
    times = iter([30, 10, 50, 40])
    monkeypatch.setattr(bench, "microseconds", lambda calls: (next(times), calls[-1]()))


def test_without_a_gpu_it_exits_with_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["bench.gpu"])
    with pytest.raises(SystemExit, match=r"^bench.gpu needs a CUDA GPU.*$"):
        bench.main()


def test_the_sum_is_a_ratio_of_total_times(tiny_sites):
    (line,) = bench.table("w4a4", list(bench.SHAPES), [2], None, 0, DEVICE)
    assert line.split() == ["w4a4", "2", "3.00", "1.25", "1.60", "80.0", "50.0"]


@pytest.mark.parametrize("fault", [1.02, torch.nan])
def test_a_wrong_kernel_is_caught_and_not_reported(tiny_sites, monkeypatch, fault):
    right = bench.linear
    monkeypatch.setattr(bench, "linear", lambda *arguments: right(*arguments) * fault)
    with pytest.raises(SystemExit, match="differs from its twin"):
        list(bench.table("w4a8", ["first"], [1], None, 0, DEVICE))


def test_random_levels_fit_an_int8():
    site = random_site("w4a8", 64, 4096)
    levels = groups.levels(site.codes, site.groups, site.bits, site.group_size)
    assert torch.equal(levels, levels.to(torch.int8).int())
