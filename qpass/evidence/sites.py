"""The sites of a quantized model, and the float weights that they stand for."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qpass.evidence import provenance
from qpass.evidence.intercept import Product
from qpass.evidence.summary import Layer, layers_with_weights
from qpass.nn import PackedStore, QuantizedFilters, QuantizedWeight
from qpass.numerics.basis import Change, changed


@dataclass(eq=False)
class StoredLayer:
    layer: Layer
    weight_name: str
    view: QuantizedWeight | QuantizedFilters

    @property
    def outputs(self) -> range:
        view = self.view
        return range(view.start, view.stop) if isinstance(view, QuantizedWeight) else range(len(view))

    @property
    def input_axis(self) -> int:
        return -2 if isinstance(self.view, QuantizedWeight) and self.view.transposed else -1

    def as_rows(self, weight: Tensor) -> Tensor:
        """With outputs first, as its store has them."""
        return weight if isinstance(self.view, QuantizedFilters) else weight.movedim(self.input_axis, -1).flatten(0, -2)


@dataclass(eq=False)
class StoredSite:
    name: str
    store: PackedStore
    layers: list[StoredLayer] = field(default_factory=list)  # A tied weight is here under each of its names.

    @property
    def distinct(self) -> list[StoredLayer]:
        return sorted({layer.outputs: layer for layer in self.layers}.values(), key=lambda layer: layer.outputs.start)

    @property
    def weight_count(self) -> int:
        return sum(layer.view.numel() for layer in self.distinct)


class Sites:
    """In the order of the summary. With a `reference`, which must be the model's source, it has float weights too."""

    def __init__(self, model: nn.Module, reference: nn.Module | None = None) -> None:
        self._by_codes: dict[int, StoredSite] = {}
        for layer, name, view in layers_with_weights(model):
            if layer.site is not None:
                site = self._by_codes.setdefault(id(view.store.codes), StoredSite(layer.site, view.store))
                site.layers.append(StoredLayer(layer, name, view))
        self._reference = reference
        self._folds = {} if reference is None else provenance.folds_from(reference, model)
        self.float_weight = functools.cache(self._float_weight)

    def __iter__(self) -> Iterator[StoredSite]:
        return iter(self._by_codes.values())

    def handler(self, handle: Callable[[StoredSite, Product], Tensor]) -> Callable[[Product], Tensor]:
        """For `intercepted`. Any other model's products run as they are."""

        def handle_ours(product: Product) -> Tensor:
            site = self._by_codes.get(id(product.site.codes))
            return product.run() if site is None else handle(site, product)

        return handle_ours

    def input_before_folds(self, layer: StoredLayer, rows: Tensor) -> Tensor:
        for fold in reversed(self._folds.get(layer.weight_name, ())):
            for change in reversed(fold):
                rows = change.input_before(rows) if _is_along(change, layer) else rows
        return rows

    def _float_weight(self, site: StoredSite) -> Tensor:
        """The reference's weights, stacked as the codes are, and in the basis that folds left the site in."""
        parts = []
        for layer in site.distinct:
            weight = operator.attrgetter(layer.weight_name)(self._reference).detach()
            parts.append(layer.as_rows(functools.reduce(changed, self._folds.get(layer.weight_name, ()), weight)))
        with torch.inference_mode(False):  # The estimate of sensitivity saves it for a backward pass.
            is_usable = len(parts) == 1 and not parts[0].is_inference()
            return (parts[0] if is_usable else torch.cat(parts)).to(site.store.codes.device)


def _is_along(change: Change, layer: StoredLayer) -> bool:
    return change.axis % layer.view.ndim == layer.input_axis % layer.view.ndim
