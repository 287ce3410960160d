"""`report`: measure what is asked for, and write it as one page."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from qpass.api.examining import Gate, checked, exam_for
from qpass.evidence import sensitivity as weighing
from qpass.evidence.compare import Comparison
from qpass.evidence.evaluate import Exam, Metric, evaluate
from qpass.evidence.manifest import current_manifest
from qpass.evidence.report import Contents, render
from qpass.evidence.sensitivity import Sensitivity
from qpass.evidence.sites import Sites
from qpass.files import replace_text
from qpass.graph.setup import uncompiled


def report(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    reference: nn.Module | None = None,
    data: Any = None,
    tokenizer: Any = None,
    gate: Gate | None = None,
    metrics: Mapping[str, Metric] | None = None,
    sensitivity: Sensitivity | None = None,
    comparison: Comparison | None = None,
) -> Path:
    """Write one self-contained HTML file on a quantized model. With nothing to measure, it shows the manifest.

    Args:
        reference: the float model. This, `data`, `tokenizer` and `metrics` are as for `evaluate`.
        gate: to run now, and to store in the manifest. By default the stored verdict is shown.
        sensitivity: a result of `qpass.sensitivity`, in place of the fast estimate.
        comparison: a result of `qpass.compare`, to show beside this model.
    """
    plain, target = uncompiled(model), _writable(path)
    _check_kinds(gate=(gate, Gate), sensitivity=(sensitivity, Sensitivity), comparison=(comparison, Comparison))
    if gate is not None and reference is None:
        raise ValueError("A gate compares with the float model: pass reference=")
    contents = Contents(current_manifest(model), sensitivity=sensitivity, comparison=comparison)
    if sensitivity is not None and sensitivity.sites.keys() != {site.name for site in Sites(plain)}:
        raise ValueError("sensitivity= is of another model: their sites differ")
    if reference is not None or data is not None or metrics:
        exam = exam_for(model, data, tokenizer, list(gate.probes) if gate else (), metrics)
        contents = _measured(contents, model, reference, exam, gate)
    replace_text(target, render(contents))
    return target


def _measured(contents: Contents, model: nn.Module, reference: Any, exam: Exam, gate: Gate | None) -> Contents:
    plain, omissions, sensitivity = uncompiled(model), [], contents.sensitivity
    source = None if reference is None else uncompiled(reference)
    looks_inside = source is not None and bool(exam.samples)
    try:
        Sites(plain, source if looks_inside else None)
    except ValueError as error:  # Such as stale scales, of which there should still be a report.
        looks_inside = False
        omissions.append(f"The layers' figures and sensitivity. {error}")
    if gate is None:
        result = evaluate(model, reference, exam, layers=looks_inside, isolate=looks_inside, noise=source is not None)
    else:
        result = checked(gate, model, reference, exam, layers=looks_inside, isolate=looks_inside).evaluation
    if source is not None and looks_inside and sensitivity is None:
        try:
            sensitivity = weighing.sensitivity(plain, source, exam.samples, exam.adapter, ())
        except ValueError as error:
            omissions.append(f"Sensitivity. {error}")
    return dataclasses.replace(
        contents,
        manifest=contents.manifest if gate is None else current_manifest(model),
        evaluation=result.to_dict(),
        is_gate_new=gate is not None,
        layers=result.layers,
        sensitivity=sensitivity,
        omissions=tuple(omissions),
    )


def _writable(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The report's path comes second, and cannot be a {type(path).__name__}")
    target = Path(path).resolve()
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file, such as report.html")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only")
    return Path(path)


def _check_kinds(**given: tuple[Any, type]) -> None:
    for name, (value, kind) in given.items():
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name}= takes a qpass.{kind.__name__}, not a {type(value).__name__}")
