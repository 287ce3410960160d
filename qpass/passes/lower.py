"""Bind the result into a live model: a packed store for each site, and a view of it in place of each weight."""

import torch
from torch import nn

from qpass.graph.program import Program, Site, UnsignedLayer, Weight
from qpass.nn import PackedStore, QuantizedFilters, QuantizedWeight, UnsignedStore
from qpass.nn.boundary import BUFFER, rotate_input
from qpass.nn.linear import take_shortcut


def lower(program: Program, model: nn.Module) -> None:
    """`model` has the structure of the program's, but no pass has run or changed it, so everything is found by name."""
    stores = {site: _store(site) for site in program.sites}
    unsigned = {layer.weight: _unsigned_view(layer) for layer in program.unsigned.values()}
    quantized = {*program.unsigned, *(parameter for site in program.sites for parameter in site.parameters)}
    targets = dict(model.named_parameters(remove_duplicate=False))
    for parameter, (name, *_) in program.names.items():
        if parameter not in quantized:
            target = targets[name]
            # A skipped one is cloned, since it may be a view of the user's.
            value = target.detach().clone() if parameter in program.skipped else parameter.data
            with torch.inference_mode(target.is_inference()):
                target.data = value.clone() if target.is_inference() else value
    for site, store in stores.items():
        _bind(site, store, model)
    for weight, view in unsigned.items():
        _replace(weight, view, model)
        _add_store(weight, view.store, model)
    for name in program.boundaries:
        rotation = program.model.get_submodule(name).get_buffer(BUFFER)
        rotate_input(model.get_submodule(name), rotation, is_saved=program.recipe.rotation != "folded")
    for module in model.modules():
        if module is not model:  # The model itself keeps its class.
            take_shortcut(module)
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # It decides by its first layer, and only float layers take those.


def _store(site: Site) -> PackedStore:
    assert site.rounded is not None
    store, site.rounded = PackedStore(site.rounded, site.weights[0].parameter.dtype), None
    return store


def _bind(site: Site, store: PackedStore, model: nn.Module) -> None:
    start = 0
    for weight in site.weights:
        shape = weight.parameter.shape
        outputs, experts = shape[-1 if weight.transposed else -2], shape[0] if len(shape) == 3 else 0
        view = QuantizedWeight(store, start, outputs, weight.transposed, experts)
        start = view.stop
        _replace(weight, view, model)
    _add_store(site.weights[0], store, model)


def _unsigned_view(layer: UnsignedLayer) -> QuantizedWeight | QuantizedFilters:
    assert layer.rounded is not None
    shape, dtype = layer.weight.parameter.shape, layer.weight.parameter.dtype
    store = UnsignedStore(layer.rounded, dtype, layer.grids)
    return QuantizedWeight(store, 0, shape[0]) if len(shape) == 2 else QuantizedFilters(store, (*shape,), layer.groups)


def _replace(weight: Weight, view: object, model: nn.Module) -> None:
    for name in weight.names:
        owner, attribute = _owner(model, name)
        owner._parameters.pop(attribute, None)
        vars(owner)[attribute] = view


def _add_store(weight: Weight, store: PackedStore, model: nn.Module) -> None:
    """One owner, so that a state dict has the codes once."""
    owner, attribute = _owner(model, weight.names[0])
    owner.add_module(f"{attribute}_store", store)


def _owner(model: nn.Module, parameter_name: str) -> tuple[nn.Module, str]:
    path, _, attribute = parameter_name.rpartition(".")
    return model.get_submodule(path), attribute
