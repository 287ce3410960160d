"""`bench.gpu` on tiny shapes. Its clock needs a GPU, so here every call takes a made-up time."""

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu as bench

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def tiny_site(monkeypatch):
    monkeypatch.setitem(bench.SHAPES, "tiny", (32, 512))
    times = iter(range(1000, 0, -1))
    monkeypatch.setattr(bench, "microseconds", lambda calls: (next(times), calls[-1]()))


def test_without_a_gpu_it_exits_with_one_line(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["bench.gpu"])
    with pytest.raises(SystemExit, match=r"^bench.gpu needs a CUDA GPU.*$"):
        bench.main()


def test_every_tile_of_every_table_passes_the_check():
    results = dict(bench.check([(40, 40)], DEVICE))
    assert set(results.values()) == {True}, results


def test_the_sweep_prints_the_fastest_tile(tiny_site):
    (line,) = bench.time_shape("tiny", [2], ["w8a16"], True, 0, DEVICE)
    *_, last_tried = bench.candidates(2, 32, 512, torch.float16, bench.tiles.chip_of(DEVICE))
    assert line.split()[:5] == ["tiny", "2", "w8a16", "1000.0", "999.0"]
    assert line.endswith(f"Tile{tuple(last_tried)}")


@pytest.mark.parametrize("fault", [1.02, torch.nan])
def test_a_wrong_kernel_is_caught_and_not_timed(tiny_site, monkeypatch, fault):
    right = bench.linear
    monkeypatch.setattr(bench, "linear", lambda *arguments: right(*arguments) * fault)
    assert not next(bench.check([(40, 40)], DEVICE))[1]
    with pytest.raises(SystemExit, match="differs from its twin"):
        list(bench.time_shape("tiny", [1], ["w8a8"], False, 0, DEVICE))
