"""Give each site that no fold has rotated a block Hadamard inside its kernel."""

from qpass.graph.program import Program
from qpass.numerics import hadamard, packing


def rotate_online(program: Program) -> None:
    for site in program.sites:
        if not program.is_rotated(site):
            block = min(hadamard.block_for(packing.padded(site.width)), getattr(program.recipe, "online_block", 128))
            signs = hadamard.random_signs(site.width).to(site.transform.multiplier)
            site.transform = site.transform._replace(multiplier=signs / block**0.5, block=block)
            program.record(site.parameters, f"rotated online ({block})")
