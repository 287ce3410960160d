"""The files that rows load: quantized models, GGUF files and the float32 model's answers.

They are built in a process of their own. So a row's process has compiled nothing before its first result, whether or
not a file was reused.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import qpass
from bench import gguf_files, reference
from bench.jobs import Job
from bench.shapes import Subject

GGUF_FORMATS = ("Q8_0", "Q4_0")


def path(subject: Subject, name: str) -> Path:
    """`name` is a preset or a GGUF format."""
    if name in GGUF_FORMATS:
        return subject.path(f"{name}.gguf")
    return subject.path(f"{name}, {subject.source}.pt" if _is_calibrated(name) else f"{name}.pt")


def is_quickly_rounded(subject: Subject, name: str) -> bool:
    """Random weights have no accuracy to keep, and how codes were chosen does not change their speed."""
    is_slow = name in qpass.PRESETS and (qpass.PRESETS[name].has_coarse_weights or _is_calibrated(name))
    return is_slow and not subject.shape.is_pretrained


def build(subject: Subject, name: str) -> None:
    with writing(path(subject, name)) as unfinished:
        if name in GGUF_FORMATS:
            gguf_files.write_quantized(subject.load(), name, unfinished)
            return
        recipe = qpass.PRESETS[name]
        if is_quickly_rounded(subject, name):
            recipe = replace(recipe, rounding="nearest", smoothing=None, clip_search=False)
        calibration = subject.calibration() if _is_calibrated(name) else None
        torch.save(qpass.quantize(subject.load(), recipe, calibration=calibration, inplace=True), unfinished)


def load_quantized(subject: Subject, preset: str) -> nn.Module:
    return torch.load(path(subject, preset), weights_only=False)


def build_references(subject: Subject, jobs: list[Job]) -> None:
    missing = [job for job in jobs if not _reference_path(subject, job).exists()]
    model = subject.load() if missing else None
    for job in missing:
        with writing(_reference_path(subject, job)) as unfinished:
            torch.save(tuple(reference.record(model, job, subject.inputs(job))), unfinished)


def load_reference(subject: Subject, job: Job) -> reference.Reference:
    return reference.Reference(*torch.load(_reference_path(subject, job)))


def _is_calibrated(preset: str) -> bool:
    return qpass.PRESETS[preset].activations == "static"


def _reference_path(subject: Subject, job: Job) -> Path:
    return subject.path(f"{job}, {subject.source}.pt")


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[Path]:
    """An interrupted build leaves no file that a later run would trust."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        unfinished = Path(folder, destination.name)
        yield unfinished
        unfinished.replace(destination)
