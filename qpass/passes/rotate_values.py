"""Rotate each attention head between the value projection and the output projection. Keeps the float function."""

import torch
from torch import Tensor

from qpass.graph.channels import Fold
from qpass.graph.nodes import Declined
from qpass.graph.program import Program, Site, Turn
from qpass.numerics import hadamard
from qpass.numerics.basis import Change
from qpass.passes import folding

_SMALLEST_BLOCK = 8


def rotate_values(program: Program) -> None:
    sites = [site for site in program.sites if not program.is_rotated(site)]
    for turn in folding.fold_each(program, sites, _rotate, "rotation stays in the kernel").values():
        program.turns.append(turn)
        program.record(turn.readers, "rotation folded (attention heads)")


def _rotate(site: Site, fold: Fold) -> Turn:
    if fold.head_width is None or fold.is_gain:
        raise Declined("its input is not a projection's, mixed by attention")
    block = hadamard.block_for(fold.head_width)
    if block < _SMALLEST_BLOCK or site.width % block:
        raise Declined(f"no Hadamard block fits heads of {fold.head_width}")
    rotation = hadamard.random_signs(block)[:, None] * hadamard.matrix(block, torch.device("cpu")) / block**0.5
    folding.apply_checked(_edits(site, fold, rotation), fold.nodes)
    return Turn(set(site.parameters), block, False, lambda further: folding.apply(_edits(site, fold, further)))


def _edits(site: Site, fold: Fold, rotation: Tensor) -> folding.Edits:
    sources = fold.labels.view(-1, len(rotation)).unique(dim=0).flatten()
    edits = {absorber.parameter: [Change(rotation, absorber.axis, channels=sources)] for absorber in fold.absorbers}
    return edits | {weight.parameter: [Change(rotation, weight.input_axis)] for weight in site.weights}
