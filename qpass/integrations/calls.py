"""What a model of transformers can be called with."""

import inspect
from typing import Any

import torch
from torch import Tensor


def accepted(model: Any, **options: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(model).forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def random_tokens(model: Any, shape: tuple[int, int]) -> Tensor:
    """By Zipf's law, since vocabularies tend to list common tokens first."""
    config = model.config.get_text_config()
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    tokens = (config.vocab_size**uniform).long() - 1
    padding = getattr(config, "pad_token_id", None)
    return tokens if padding is None else torch.where(tokens == padding, (padding + 1) % config.vocab_size, tokens)


def cache_argument(model: Any) -> str:
    """Also the name of the output's field."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
