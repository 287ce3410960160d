"""What rounding does inside each layer, on the input that the quantized model gives it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qpass.evidence.intercept import Lookup, Product
from qpass.evidence.sites import Sites, StoredLayer, StoredSite
from qpass.numerics import groups, packing

_RANGE_POINTS = 33


class Spread(NamedTuple):
    least: float
    p5: float
    median: float
    p95: float
    most: float


@dataclass(frozen=True)
class LayerReport:
    """A signal-to-noise ratio is in decibels, and infinite where there is no error."""

    name: str
    site: str
    format: str
    clip_rate: float  # The share of its input's values that lie beyond their grid.
    weight_scales: Spread  # The step between two codes, over rows or groups.
    input_scales: Spread | None  # Over tokens; None where the input stays float.
    weight_sqnr: float
    input_sqnr: float
    sqnr: float  # This and the next two are of its output, beside the float weight's on the same input.
    cosine: float
    nrmse: float
    # Of its input in the "float" model, then "smoothed", then "rotated" too: each channel's peak over the root mean
    # square of all, as evenly spaced quantiles from the largest channel to the smallest.
    ranges: dict[str, tuple[float, ...]]


class _Sums:
    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self.peaks: dict[str, Tensor] = {}
        self.scales: list[Tensor] = []

    def add_squares(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.totals[name] += torch.linalg.vector_norm(value.float(), dim=-1).double().square().sum().item()


class LayerObserver:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._sums: dict[tuple[StoredSite, range], _Sums] = defaultdict(_Sums)

    def __call__(self, site: StoredSite, product: Product) -> Tensor:
        result = product.run()
        if not isinstance(product, Lookup) and result.numel():
            layer = next(layer for layer in site.layers if product.outputs.start in layer.outputs)
            sums, exact = self._sums[site, layer.outputs], product.in_float(self._sites.float_weight(site))
            sums.add_squares(output=exact, result=result, output_error=result.float() - exact.float())
            self._add_input(sums, layer, product)
        return result

    def _add_input(self, sums: _Sums, layer: StoredLayer, product: Product) -> None:
        rows, transform = product.rows().float(), product.site.transform
        stages = {
            "float": self._sites.input_before_folds(layer, rows),
            "smoothed": transform._replace(block=1).of_input(rows)[:, : rows.shape[1]],
            "rotated": transform.of_input(rows),
        }
        sums.add_squares(**stages)
        sums.totals["rows"] += len(rows)
        for stage, values in stages.items():
            peaks = values.abs().amax(0)
            sums.peaks[stage] = sums.peaks.get(stage, peaks).maximum(peaks)
        if product.rounds_input:
            grid, values = product.site.input_grid, stages["rotated"]
            codes, scales = grid.round(values)
            sums.add_squares(input_error=codes * scales - values)
            sums.totals["clipped"] += grid.clipped(values).sum().item() / rows.shape[1]
            sums.scales.append(scales.flatten().cpu() if grid.scale is None else grid.scale.cpu())

    def reports(self) -> dict[str, LayerReport]:
        """For the layers that the data reached."""
        return {
            layer.layer.name: self._report(site, layer, self._sums[site, layer.outputs])
            for site in self._sites
            for layer in site.layers
            if (site, layer.outputs) in self._sums
        }

    def _report(self, site: StoredSite, layer: StoredLayer, sums: _Sums) -> LayerReport:
        totals, weight = sums.totals, self._sites.float_weight(site)[layer.outputs.start : layer.outputs.stop]
        sums.add_squares(weight=weight, weight_error=layer.as_rows(layer.view.float().dequantize()) - weight)
        # Where nothing was rounded, the outputs differ only by the order of a float sum.
        is_exact = not totals["weight_error"] and not totals["input_error"]
        signal, error = totals["output"], 0.0 if is_exact else totals["output_error"]
        both = 2 * math.sqrt(signal * totals["result"])
        return LayerReport(
            name=layer.layer.name,
            site=site.name,
            format=layer.layer.format,
            clip_rate=totals["clipped"] / totals["rows"],
            weight_scales=_spread(_weight_steps(site, layer)),
            input_scales=_spread(torch.cat(sums.scales)) if sums.scales else None,
            weight_sqnr=_decibels(totals["weight"], totals["weight_error"]),
            input_sqnr=_decibels(totals["rotated"], totals["input_error"]),
            sqnr=_decibels(signal, error),
            cosine=1.0 if not error else (signal + totals["result"] - error) / both if both else 0.0,
            nrmse=10 ** (-_decibels(signal, error) / 20),
            ranges={stage: _range(peaks, totals[stage] / totals["rows"]) for stage, peaks in sums.peaks.items()},
        )


def _decibels(signal: float, error: float) -> float:
    return math.inf if error == 0 else -math.inf if signal == 0 else 10 * (math.log10(signal) - math.log10(error))


def _spread(values: Tensor) -> Spread:
    return Spread(*np.quantile(values.cpu().numpy(), [0, 0.05, 0.5, 0.95, 1]).tolist())


def _weight_steps(site: StoredSite, layer: StoredLayer) -> Tensor:
    operands, start, stop = site.store.operands(), layer.outputs.start, layer.outputs.stop
    steps = operands.scale[start:stop, None]
    if operands.groups is None:
        return steps
    return steps * groups.decode(packing.plain_rows(operands.groups, start, stop), operands.bits)[0]


def _range(peaks: Tensor, row_power: float) -> tuple[float, ...]:
    size = math.sqrt(row_power / len(peaks)) or 1
    return tuple(np.quantile(peaks.cpu().numpy() / size, np.linspace(1, 0, _RANGE_POINTS)).tolist())
