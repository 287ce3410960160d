"""What a quantized model holds: one packed store for each site, and weights that are views of it."""

from qpass.nn.filters import QuantizedFilters, UnsignedStore
from qpass.nn.store import PackedStore, is_quantized
from qpass.nn.weight import QuantizedWeight

__all__ = ["PackedStore", "QuantizedFilters", "QuantizedWeight", "UnsignedStore", "is_quantized"]
