"""The range that a site's activations are rounded over: one static scale, or a clip of each token's own range."""

from torch import Tensor

from qpass.graph.program import Program, Site
from qpass.numerics.error import OutputError
from qpass.numerics.observers import OBSERVERS, Histogram
from qpass.numerics.statistics import RowSample

_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)


class RangeObserver:
    def __init__(self) -> None:
        self.histogram, self.sample = Histogram(), RowSample()

    def update(self, rows: Tensor) -> None:
        self.histogram.update(rows)
        self.sample.update(rows)


def set_static_scale(site: Site, weight: Tensor, observer: RangeObserver | None, program: Program) -> None:
    """The scale, among the observers', that leaves the least error at the site's output. `weight` is transformed."""
    grid = site.input_grid
    if grid is None or observer is None or not observer.histogram.peak:
        program.remark(site.parameters, "scales each token, as the data gave no range for a static scale")
        return
    names = OBSERVERS if site.recipe.observer == "auto" else [site.recipe.observer]
    ranges = {name: weight.new_tensor([OBSERVERS[name](observer.histogram, grid.largest)]) for name in names}
    grids = {name: grid._replace(scale=grid.scale_for(reach)) for name, reach in ranges.items()}
    rows, counts = observer.sample.result()
    error = OutputError(rows, counts, weight)
    as_is = site.transform.identity(weight.shape[1], weight.device)
    best = min(grids, key=lambda name: error(as_is, None, grids[name]))
    site.input_grid = grids[best]
    program.record(site.parameters, f"{best} scale")
    measure_clipping(site, rows, counts)


def search_clip(site: Site, error: OutputError, program: Program) -> None:
    grid = site.input_grid
    if grid is not None and grid.clip is not None and site.recipe.activation_clip == "auto":
        grids = {clip: grid._replace(clip=grid.clip.new_tensor([clip])) for clip in _CLIPS}
        best = min(grids, key=lambda clip: error(site.transform, None, grids[clip]))
        site.input_grid = grids[best]
        program.record(site.parameters, f"input clipped {best:g}")


def measure_clipping(site: Site, rows: Tensor, counts: Tensor) -> None:
    """`rows` are a sample of the transformed input, and `counts` how many each stands for."""
    if site.input_grid is not None:
        site.clip_rate = (counts @ site.input_grid.clipped(rows).float().mean(-1) / counts.sum()).item()
