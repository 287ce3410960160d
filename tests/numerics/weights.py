from qpass.numerics import groups


def restored(rounded, grid, width):
    """The float weight that a result of `round_weight` stands for."""
    codes = rounded.codes
    levels = codes if grid.word is None else groups.levels(codes, rounded.groups, grid.bits, grid.size_for(width))
    return levels[:, :width] * rounded.scale[:, None]
