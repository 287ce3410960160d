"""A config's model, built and run on the meta device: every shape, and no memory."""

import copy
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from qpass.evidence.plan import CacheLayers, Matrix
from qpass.graph.adapter import Call
from qpass.integrations.calls import cache_argument
from qpass.integrations.transformers import TransformersAdapter

_TOKENS = 3
# For a config that names no class of the library's: the first of these that has a model for it.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")
# By exact name, since a subclass holds other things. A dummy reads another layer's keys.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_WEIGHTS_ALONE = "Pass tokens=0 for the weights alone"
_aten = torch.ops.aten
# The place of each product's left operand. The right one follows it.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten._grouped_mm: 0, _aten.addmm: 1, _aten.baddbmm: 1}


class TransformersOutline:
    def __init__(self, source: Any, trust_remote_code: bool = False) -> None:
        source = getattr(source, "_orig_mod", source)
        is_model = isinstance(source, hf.PreTrainedModel)
        config = _config_from(source.config if is_model else source, trust_remote_code)
        stated = source.dtype if is_model else config.dtype or config.get_text_config().dtype
        # Saving a model leaves its config with the dtype's name.
        self.dtype: torch.dtype = getattr(torch, stated) if isinstance(stated, str) else stated or torch.float32
        self.model: Any = _build(config, type(source) if is_model else None, trust_remote_code)

    def matrices(self) -> list[Matrix]:
        """As in `quantize`: what a run multiplies by, less the routers, and the linear layers that it leaves out."""
        adapter = TransformersAdapter()
        example = adapter.example(self.model)
        with _Products(self.model) as seen:
            if example is not None:
                self._run(example, "Give bits= in place of recipe=")
        linear = [module.weight for module in self.model.modules() if isinstance(module, nn.Linear)]
        found = {weight: (weight.shape[1], weight) for weight in linear} | seen.readers
        heads = set(adapter.heads(self.model))
        return [
            Matrix(weight, inputs, id(source), weight in heads)
            for weight, (inputs, source) in found.items()
            if weight not in seen.routers
        ]

    def cache_layers(self) -> list[CacheLayers]:
        model, name = self.model, type(self.model).__name__
        if model.config.is_encoder_decoder:
            raise ValueError(f"{name} is an encoder-decoder, whose cache depends on two lengths. {_WEIGHTS_ALONE}")
        if not model.can_generate():
            return []
        inputs = {"input_ids": torch.zeros(1, _TOKENS, dtype=torch.long), "use_cache": True, "return_dict": True}
        cache = self._run(Call((), inputs), _WEIGHTS_ALONE).get(cache_argument(model))
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}.difference(_PLAIN_LAYERS)
        if kinds or type(cache) is not hf.DynamicCache:
            found = ", ".join(sorted(kinds)) or ("no KV cache" if cache is None else type(cache).__name__)
            raise ValueError(f"{name} keeps a state that is not plain keys and values ({found}). {_WEIGHTS_ALONE}")
        return [_cache_layer(layer) for layer in cache.layers if getattr(layer, "keys", None) is not None]

    def _run(self, call: Call, advice: str) -> Any:
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.device("meta"), _NoShortcuts():
                return self.model(**call.copy_to(torch.device("meta")).kwargs)
        except Exception as error:
            name = type(self.model).__name__
            raise ValueError(f"{name} does not run without its weights ({error}). {advice}") from error


class _NoShortcuts(TorchDispatchMode):
    """Says no to each question about values, such as whether a mask can be left out. None decides a size here."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket is _aten._local_scalar_dense and args[0].is_meta and args[0].dtype == torch.bool:
            return False
        return operator(*args, **(kwargs or {}))


class _Products(TorchDispatchMode):
    """Notes each parameter that is multiplied by, with the width and the source of its input."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = set(model.parameters())
        self.readers: dict[Any, tuple[int, Tensor]] = {}
        self.routers: set[Tensor] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (place := _PRODUCTS.get(operator.overloadpacket)) is not None:
            rows, weight = args[place : place + 2]
            if _viewed(weight) in self._parameters:
                self.readers[_viewed(weight)] = rows.shape[-1], _viewed(rows)
        elif operator.overloadpacket is _aten.topk and self.readers:
            latest, (inputs, _) = next(reversed(self.readers.items()))
            if latest.numel() == inputs * args[0].shape[-1]:
                self.routers.add(latest)
        return operator(*args, **(kwargs or {}))


def _viewed(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _cache_layer(layer: Any) -> CacheLayers:
    values = (layer.keys.numel() + layer.values.numel()) // layer.keys.shape[-2]
    # The last place in a window is the new token's own.
    return CacheLayers(values, layer.sliding_window - 1 if layer.is_sliding else None)


def _build(config: Any, model_class: Any, trust_remote_code: bool) -> nn.Module:
    build: Callable[..., nn.Module]
    if model_class := model_class or _library_class(config):
        build = model_class._from_config
    else:
        is_language_model = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        auto = hf.AutoModelForCausalLM if is_language_model else hf.AutoModel
        build = functools.partial(auto.from_config, trust_remote_code=trust_remote_code)
    try:
        with torch.inference_mode(False), torch.device("meta"):
            # Whatever the plan's dtype: the product of stacked experts has a meta kernel for this one only.
            return build(config, dtype=torch.bfloat16, attn_implementation="eager").eval()
    except Exception as error:
        raise ValueError(f"No {config.model_type} model can be built from this config: {error!r}") from error


def _library_class(config: Any) -> Any:
    named = [getattr(hf, name, None) for name in config.architectures or ()]
    tasks = [getattr(hf, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    usual = (task[type(config)] for task in tasks if type(config) in task)
    return next((kind for kind in named if getattr(kind, "config_class", None) is type(config)), next(usual, None))


def _config_from(source: Any, trust_remote_code: bool) -> Any:
    """Always a copy, since building a model writes to its config."""
    if isinstance(source, hf.PreTrainedConfig):
        return copy.deepcopy(source)
    if isinstance(source, Mapping):
        return _from_fields(copy.deepcopy(dict(source)), "The config")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"plan takes a transformers config or model, a dict, a path or a hub name, not a {type(source).__name__}. "
            "Numbers go by name, as in parameters=13e9"
        )
    path = Path(source).expanduser()
    is_local = (
        path.exists() or not isinstance(source, str) or path.suffix == ".json" or source.startswith((".", "/", "~"))
    )
    if trust_remote_code or not is_local:
        return hf.AutoConfig.from_pretrained(path if is_local else source, trust_remote_code=trust_remote_code)
    path = path / "config.json" if path.is_dir() else path
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=_untagged)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON in UTF-8: {error}") from error
    return _from_fields(fields, str(path))


def _untagged(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _from_fields(fields: Any, name: str) -> Any:
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"{name} has no model_type, so it is not a transformers config")
    if kind not in hf.CONFIG_MAPPING:
        raise ValueError(
            f"{name} has the model_type {kind!r}, which transformers {hf.__version__} does not know. "
            "If the model has code of its own, give its folder or hub name and trust_remote_code=True"
        )
    try:
        return hf.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        raise ValueError(f"{name} is not a valid {kind} config: {error}") from error
