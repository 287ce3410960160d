"""Rotate each attention head between the value projection and the output projection. Keeps the float function."""

import torch

from qpass.graph.channels import Fold
from qpass.graph.nodes import Declined
from qpass.graph.program import Program, Site
from qpass.numerics import hadamard
from qpass.passes import folding

_SMALLEST_BLOCK = 8


def rotate_values(program: Program) -> None:
    sites = [site for site in program.sites if not program.rotated.issuperset(site.parameters)]
    for site in folding.fold_each(program, sites, _rotate, "rotation stays in the kernel"):
        program.rotated.update(site.parameters)
        program.record(site.parameters, "rotation folded (attention heads)")


def _rotate(site: Site, fold: Fold) -> None:
    if fold.head_width is None or fold.is_gain:
        raise Declined("its input is not a projection's, mixed by attention")
    block = hadamard.block_for(fold.head_width)
    if block < _SMALLEST_BLOCK or site.width % block:
        raise Declined(f"no Hadamard block fits heads of {fold.head_width}")
    rotation = hadamard.random_signs(block)[:, None] * hadamard.matrix(block, torch.device("cpu")) / block**0.5
    sources = fold.labels.view(-1, block).unique(dim=0).flatten()
    edits = {}
    for absorber in fold.absorbers:
        value = absorber.parameter.detach().float().movedim(absorber.axis, -1).clone()
        value[..., sources] = hadamard.multiply_blocks(value[..., sources], rotation)
        edits[absorber.parameter] = value.movedim(-1, absorber.axis)
    for weight in site.weights:
        edits[weight.parameter] = hadamard.multiply_blocks(
            weight.parameter.detach().float(), rotation, weight.input_axis
        )
    folding.apply_checked(edits, fold.nodes)
