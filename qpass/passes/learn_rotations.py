"""Turn each folded rotation further, to where rounding costs the model least (SpinQuant).

The paper descends the loss of a whole rounded model. This descends that loss's expectation to second order: each row's
squared step, times how much the output feels that row. It has no rounding noise in it, and needs no pass of the model.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass import progress
from qpass.graph.program import Program, Site, Turn
from qpass.numerics import cayley, hadamard
from qpass.passes.observe import Reading, observed
from qpass.passes.sensitivity import measure_sensitivity

_BATCHES = 8
_ROWS_A_BATCH = 256
_MOST_ROWS = 2048
_ROWS_A_STEP = 1024


class _Term(NamedTuple):
    """Rows, each scaled by what an error in it costs, and the function that gives the steps they are rounded in."""

    rows: Tensor
    steps: Callable[[Tensor], Tensor]


class _Sample:
    def __init__(self, site: Site) -> None:
        self.rows: list[Tensor] = []
        self.sensitivities: list[Tensor] = []

    def update(self, reading: Reading) -> None:
        if sum(map(len, self.rows)) < _MOST_ROWS:
            stride = -(-len(reading.rows) // _ROWS_A_BATCH)
            felt = reading.rows.new_ones(len(reading.rows)) if reading.sensitivity is None else reading.sensitivity
            self.rows.append(reading.rows[::stride].clone())
            self.sensitivities.append(felt[::stride].clone())


def learn_rotations(program: Program) -> None:
    sites = [site for site in program.sites if program.is_rotated(site) and _is_rounded(site)]
    brief = dataclasses.replace(program, traced_data=program.traced_data[:: -(-len(program.traced_data) // _BATCHES)])
    measure_sensitivity(brief, sites, with_curvature=False)
    terms = {site: _terms(site, sample) for site, sample in observed(brief, "Sampling", sites, _Sample) if sample}
    for site in sites:
        site.sensitivities = {}
    for turn in progress.track("Learning rotations", program.turns):
        if readers := [site for site in terms if turn.readers.issuperset(site.parameters)]:
            turn.apply(_learn(turn, [term for site in readers for term in terms[site]]))
            program.record(turn.readers, "rotation learned")


def _is_rounded(site: Site) -> bool:
    return site.weight_grid is not None or site.input_grid is not None


def _terms(site: Site, sample: _Sample) -> list[_Term]:
    rows, terms = torch.cat(sample.rows), []
    if site.recipe.centres_input and site.recipe.centring and site.recipe.smoothing is not None:
        rows = rows - rows.median(0).values
    costs = torch.cat(sample.sensitivities) * rows.norm(dim=-1)
    typical = costs.square().mean().sqrt()
    if inputs := site.input_grid:
        # Tempered, so that a few tokens do not decide for all.
        terms.append(_Term(F.normalize(rows) * (costs * typical).sqrt()[:, None], lambda rows: inputs.round(rows)[1]))
    if weights := site.weight_grid:
        terms.append(_Term(F.normalize(site.matrix()) * typical, weights.steps))
    return terms


def _learn(turn: Turn, terms: list[_Term]) -> Tensor:
    generator, count = torch.Generator().manual_seed(0), -(-_ROWS_A_STEP // len(terms))

    def loss_of(rotation: Tensor) -> Tensor:
        picked = [rows[torch.randint(len(rows), (count,), generator=generator, device="cpu")] for rows, _ in terms]
        turned = hadamard.multiply_blocks(torch.cat(picked), rotation).split(count)
        return torch.stack([term.steps(rows).square().mean() for term, rows in zip(terms, turned, strict=True)]).sum()

    return cayley.learn_rotation(turn.block, turn.keeps_ones, loss_of, terms[0].rows.device)
