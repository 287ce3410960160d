"""The way of a model, as the list of its passes."""

import torch
from torch import nn

from qpass.graph.program import Program
from qpass.passes.calibrate_convolutions import calibrate_convolutions
from qpass.passes.capture import capture_data, capture_example
from qpass.passes.find_convolutions import find_convolutions
from qpass.passes.find_sites import find_sites
from qpass.passes.fold_scales import fold_scales
from qpass.passes.learn_rotations import learn_rotations
from qpass.passes.lower import lower
from qpass.passes.rotate_online import rotate_online
from qpass.passes.rotate_residual import rotate_residual
from qpass.passes.rotate_values import rotate_values
from qpass.passes.round import round_sites
from qpass.passes.round_convolutions import round_convolutions
from qpass.passes.sensitivity import measure_sensitivity
from qpass.passes.smooth import smooth
from qpass.passes.verify import verify_sites, verify_weights


@torch.no_grad()
def run(program: Program, destination: nn.Module) -> None:
    """Only the last pass touches `destination`, so a refusal leaves it as it was."""
    rotation = program.recipe.rotation
    verify_weights(program)
    capture_example(program)
    if rotation in ("folded", "full", "learned"):
        find_sites(program, by_recipe=False)
        rotate_residual(program)
        rotate_values(program)
        capture_example(program)  # The stream's ends have new nodes.
    elif rotation == "heads":
        find_sites(program, by_recipe=False)
        rotate_values(program)
    capture_data(program)
    find_convolutions(program)
    find_sites(program)
    verify_sites(program)
    if rotation == "learned":
        learn_rotations(program)
    if rotation:
        rotate_online(program)
    smooth(program)
    fold_scales(program)
    measure_sensitivity(program, [site for site in program.sites if site.recipe.curvature and site.weight_grid])
    round_sites(program)
    calibrate_convolutions(program)
    round_convolutions(program)
    lower(program, destination)
