"""What the template shows, in the shape that it shows it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qpass.evidence.compare import Comparison
from qpass.evidence.layers import LayerReport
from qpass.evidence.manifest import Manifest
from qpass.evidence.report import axes, heat
from qpass.evidence.report.axes import Axis
from qpass.evidence.sensitivity import Sensitivity

_LEAST_DECIBELS, _LEAST_BITS = 12, 4
_WIDEST_SITES = 6


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    evaluation: dict[str, Any] | None = None  # As JSON values. Without one, the manifest's is shown.
    is_gate_new: bool = False
    layers: dict[str, LayerReport] = field(default_factory=dict)
    sensitivity: Sensitivity | None = None
    comparison: Comparison | None = None
    omissions: tuple[str, ...] = ()  # What could not be measured, and why.


class Point(NamedTuple):
    title: str
    kind: str  # "this", "float" or "other"
    bytes: float
    kl: float
    interval: Sequence[float]  # Empty if it is not known.


def render(contents: Contents) -> str:
    import jinja2  # Few programs that import qpass need it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": axes.number, "percent": axes.percent, "size": axes.size}
    environment.globals |= {"Axis": Axis, "interval_of": _interval_of, "infinity": math.inf}
    manifest, result = contents.manifest, contents.evaluation or contents.manifest.evaluation
    return environment.get_template("page.html").render(
        vars(contents),
        result=result,
        formats=list(dict.fromkeys(layer["format"] for layer in manifest.layers.values())),
        parts=_parts(result) if result else {},
        heat=_heat(contents),
        ranges=_ranges(contents.layers),
        points=list(_points(contents, result)),
        facts={name: text for name, text in _facts(manifest).items() if text},
    )


def _interval_of(scores: dict[str, Any], figure: str) -> list[float]:
    ends = axes.finite(scores["intervals"].get(figure, {}).values())
    return ends if len(ends) == 2 else []


def _parts(result: dict[str, Any]) -> dict[str, list[tuple[str, Any, Any]]]:
    """By section: each part's name, its scores, and those of the float model's noise."""
    noise = result["noise"] or {}
    return {
        section: [(name, scores, noise.get(section, {}).get(name)) for name, scores in result[section].items()]
        for section in ("slices", "by_position", "isolation")
        if result[section]
    }


def _heat(contents: Contents) -> dict[str, Any]:
    """Without the layers' reports, it shows their bits."""
    stored = contents.manifest.layers
    if contents.layers:
        values, span = {name: report.sqnr for name, report in contents.layers.items()}, _LEAST_DECIBELS
    else:
        values, span = {name: layer["weight_bits"] or 32 for name, layer in stored.items()}, _LEAST_BITS
    grids, loose = heat.layout([*stored, *contents.manifest.protected])
    return {"grids": grids, "loose": loose, "figures": values, "shading": heat.Shading.of(values.values(), span)}


def _ranges(layers: dict[str, LayerReport]) -> dict[str, Any] | None:
    """The layers of a site read one input."""
    sites = {report.site: report.ranges for report in layers.values()}
    sites = {name: own for name, own in sites.items() if all(math.isfinite(each[0]) for each in own.values())}
    if not sites:
        return None
    peaks = {stage: [own[stage][0] for own in sites.values()] for stage in next(iter(sites.values()))}
    widest = dict(sorted(sites.items(), key=lambda pair: -pair[1]["float"][0])[:_WIDEST_SITES])
    top = max(1, *(peak for own in peaks.values() for peak in own))
    # Dead channels would stretch the axis to no purpose.
    least = max(0.1, min(curve[-1] for own in widest.values() for curve in own.values()))
    return {
        "names": list(sites),
        "peaks": peaks,
        "peak_axis": Axis.log([1, top]),
        "widest": widest,
        "axis": Axis.log([least, top]),
    }


def _points(contents: Contents, result: dict[str, Any] | None) -> Iterator[Point]:
    size = contents.manifest.size
    if result and result["kl"] is not None:
        yield Point("this model", "this", size["bytes"], result["kl"], _interval_of(result, "kl"))
    for row in contents.comparison.rows if contents.comparison else ():
        ends = row.interval if all(map(math.isfinite, row.interval)) else ()
        yield Point(row.title + ", raised" * row.is_raised, "other", row.bytes, row.kl, ends)
    yield Point("float model", "float", size["float_bytes"], 0, ())


def _facts(manifest: Manifest) -> dict[str, Any]:
    source, where, budget = manifest.source, manifest.environment, manifest.budget or {}
    tensors = (f"{kind}: {_listed(own, '{1} {0}')}" for kind, own in manifest.tensors.items())
    return {
        "Source": ", ".join(filter(None, (source["name"], source["class"], source["dtype"]))),
        "Revision": source["revision"],
        "Weights' hash": source["weights_hash"],
        "Target": manifest.target,
        "Tensors": "; ".join(tensors),
        "Budget": _listed({name: budget[name] for name in ("max_kl", "bits") if name in budget}, "{} {:.4g}"),
        "Skipped": ", ".join(manifest.skip),
        **_calibration(manifest.calibration),
        "Tokenizer's hashes": _listed({name: own for name, own in (manifest.tokenizer or {}).items() if own}),
        "Kernels": ", ".join(where["kernels"]),
        "Hardware": where["hardware"],
        "Versions": _listed(where["versions"]),
        "Back to float": manifest.baseline,
    }


def _calibration(calibration: dict[str, Any] | None) -> dict[str, Any]:
    if calibration is None:
        return {"Calibration": "none"}
    profile, corpus = calibration["profile"], calibration["corpus"]
    text = f", {profile['tokens']:,} tokens, the longest {profile['longest']:,}" if profile["tokens"] else ""
    return {
        "Calibration": f"{profile['samples']:,} samples{text}",
        "Calibration's source": "the model's own text" if corpus == "self" else corpus and ", ".join(corpus["files"]),
        "Calibration's slices": _listed(profile["slices"], "{} ({:,})"),
        "Calibration's hash": profile["hash"],
    }


def _listed(pairs: dict[str, Any], form: str = "{} {}") -> str:
    return ", ".join(form.format(*pair) for pair in pairs.items())
