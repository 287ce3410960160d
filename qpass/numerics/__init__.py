"""Tensors in, tensors out: grids, packing, transforms, observers and rounding."""
