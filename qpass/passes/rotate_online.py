"""Give each site that no fold has rotated a block Hadamard inside its kernel."""

from qpass.graph.program import Program
from qpass.numerics import hadamard, packing


def rotate_online(program: Program) -> None:
    recipe = program.recipe
    for site in program.sites:
        if not program.is_rotated(site) and not (recipe.rotation == "heads" and site.recipe.has_fine_input):
            block = min(hadamard.block_for(packing.padded(site.width)), int(recipe.online_block))
            # Small blocks are for export, where signs that every block shares go into its matrix.
            period = site.width if recipe.online_block == hadamard.LARGEST_BLOCK else block
            signs = hadamard.random_signs(period).repeat(-(-site.width // period))[: site.width]
            signs = signs.to(site.transform.multiplier)
            site.transform = site.transform._replace(multiplier=signs / block**0.5, block=block)
            program.record(site.parameters, f"rotated online ({block})")
