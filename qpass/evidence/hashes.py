"""Content hashes of weights and tokenizers, which are the same on every machine."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from qpass.nn import PackedStore

# Tokenizers with one vocabulary may still differ in case, spaces, digits and the tokens that they add.
_SAMPLE_TEXT = "The 2 cafés' Prices rose 1234.5%,\n\tdidn't they?  x_y = {'Z': [0]}"


def weights_hash(model: nn.Module) -> str:
    """Of the names and values of what it saves, but for its stores. Widening their dtype does not change it."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for path, module in model.named_modules():
        if not isinstance(module, PackedStore):
            tensors |= {f"{path}.{name}": buffer for name, buffer in saved_buffers(module).items()}
    return _tensors_hash(tensors)


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    unsaved = getattr(module, "_non_persistent_buffers_set", ())
    return {name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved}


def codes_hash(model: nn.Module) -> str:
    stores = ((name, module) for name, module in model.named_modules() if isinstance(module, PackedStore))
    return _tensors_hash({k: v for name, store in stores for k, v in store.state_dict(prefix=f"{name}.").items()})


def tokenizer_hashes(tokenizer: Any) -> dict[str, str | None]:
    vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None
    template = getattr(tokenizer, "chat_template", None)
    return {
        "vocabulary": _json_hash([vocabulary, list(tokenizer(_SAMPLE_TEXT, verbose=False)["input_ids"])]),
        "template": _json_hash(template) if template else None,
    }


def _json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _tensors_hash(tensors: Mapping[str, Tensor]) -> str:
    plain = {name: tensor for name, tensor in tensors.items() if type(tensor) in (Tensor, nn.Parameter)}
    with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:  # hashlib lets go of the interpreter's lock.
        return _json_hash(dict(zip(plain, pool.map(_tensor_hash, plain.values()), strict=True)))


def _tensor_hash(tensor: Tensor) -> tuple[list[int], str]:
    values = tensor.new_empty(0, device="cpu") if tensor.is_meta else tensor.detach().to_dense().cpu()
    values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    return list(tensor.shape), hashlib.sha256(values.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
