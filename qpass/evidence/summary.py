"""What happened to each layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from qpass import ops
from qpass.evidence.text import table
from qpass.graph.program import Program, layer_name
from qpass.nn import PackedStore, QuantizedFilters
from qpass.recipe import Recipe

_ATTRIBUTE = "_qpass_record"
PROTECTED = "left in float to meet the budget"


@dataclass(frozen=True)
class Layer:
    name: str
    format: str  # "float" for a layer that was left alone.
    site: str | None = None  # The first of the layers that read the same input.
    rewrites: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()  # What was not done, and why.
    kernel: str | None = None


@dataclass(frozen=True)
class _Record:
    recipe: Recipe
    layers: tuple[tuple[Layer, str], ...]  # Each with the name of its weight.
    notes: tuple[str, ...]
    float_bytes: int


class Summary(str):
    """The table as text, with its contents as attributes."""

    recipe: Recipe
    layers: dict[str, Layer]
    notes: tuple[str, ...]
    bytes: int
    float_bytes: int
    bits: float  # For each weight of a product that was not skipped, with all that its store holds.

    def __repr__(self) -> str:
        return str(self)


def attach_record(program: Program, model: nn.Module, float_bytes: int) -> None:
    sites = {parameter: site for site in program.sites for parameter in site.parameters}
    layers = []
    for parameter, names in program.names.items():
        for name in names:
            if site := sites.get(parameter) or program.unsigned.get(parameter):
                rewrites, remarks = tuple(program.rewrites[parameter]), tuple(program.remarks[parameter])
                layers.append((Layer(layer_name(name), site.recipe.format, site.name, rewrites, remarks), name))
            elif parameter in program.left_float:
                layers.append((Layer(layer_name(name), "float", remarks=(program.left_float[parameter],)), name))
    setattr(model, _ATTRIBUTE, _Record(program.recipe, tuple(layers), tuple(program.notes), float_bytes))


def has_record(model: nn.Module) -> bool:
    """Whether `qpass.quantize` returned it."""
    return _ATTRIBUTE in vars(model)


def stored_bytes(model: nn.Module) -> int:
    """Parameters and buffers; a tied one counts once."""
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def summarize(model: nn.Module) -> Summary:
    entries, record = list(layers_with_weights(model)), _record_of(model)
    layers, size = {layer.name: layer for layer, _, _ in entries}, stored_bytes(model)
    quantized = [layer for layer in layers.values() if layer.site is not None]
    counted = {id(weight): weight for layer, _, weight in entries if layer.site or layer.remarks == (PROTECTED,)}
    bits = 8 * sum(map(_bytes_of, {getattr(weight, "store", weight) for weight in counted.values()}))
    bits_a_weight = bits / max(1, sum(weight.numel() for weight in counted.values()))
    is_mixed = record.recipe.overrides and len({layer.format for layer in quantized} | {record.recipe.format}) > 1
    heading = (
        f"{'mixed' if is_mixed else record.recipe.format}: {len(quantized)} of {len(layers)} layers quantized, at "
        f"{bits_a_weight:.2f} bits a weight; {size / 1e6:.1f} MB, {size / record.float_bytes:.2f} of the original"
    )
    summary = Summary("\n".join([heading, *record.notes, "", _table(list(layers.values()))]))
    summary.recipe, summary.layers, summary.notes = record.recipe, layers, record.notes
    summary.bytes, summary.float_bytes, summary.bits = size, record.float_bytes, bits_a_weight
    return summary


def layers_with_weights(model: nn.Module) -> Iterator[tuple[Layer, str, Any]]:
    """Each layer as it is now, its weight's name, and the weight."""
    for layer, weight_name in _record_of(model).layers:
        weight: object = model
        for name in weight_name.split("."):  # The user may have replaced any of them.
            weight = getattr(weight, name, None)
        yield _as_it_runs(layer, weight), weight_name, weight


def _record_of(model: nn.Module) -> _Record:
    if not has_record(model):
        raise ValueError("This model is not a result of qpass.quantize")
    return getattr(model, _ATTRIBUTE)


def _bytes_of(held: PackedStore | Tensor) -> int:
    return held.plain_bytes() if isinstance(held, PackedStore) else held.nbytes


def _as_it_runs(layer: Layer, weight: object) -> Layer:
    """The kernel depends on where the model is now."""
    store = getattr(weight, "store", None)
    if not isinstance(store, PackedStore):
        return layer if layer.site is None else Layer(layer.name, "float", remarks=("replaced after quantizing",))
    is_dynamic = store.operands().input_scale is None
    format = layer.format.removesuffix("-static") if is_dynamic else layer.format
    is_grouped = isinstance(weight, QuantizedFilters) and weight.groups > 1
    return replace(layer, format=format, kernel=ops.TWIN if is_grouped else ops.kernel_for(store.codes).name)


def _table(layers: list[Layer]) -> str:
    rows = [("layer", "format", "kernel", "rewrites; and why not")]
    for layer in layers:
        story = "; ".join(filter(None, [", ".join(layer.rewrites), *layer.remarks]))
        rows.append((layer.name, layer.format, layer.kernel or "", story))
    return table(rows)
