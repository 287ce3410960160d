"""A decoder-only model of transformers, with its cache as plain tensors or its attention replaced."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from qpass.graph.decoder import Attend, AttentionLayer
from qpass.graph.nodes import Declined
from qpass.integrations.calls import accepted, cache_argument, random_tokens

_IMPLEMENTATION = "qpass_export"
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams", "length_penalty")
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")
_mask: ContextVar[Callable[..., Tensor | None]] = ContextVar("mask")

transformers.AttentionInterface.register(
    _IMPLEMENTATION, lambda module, *args, **kwargs: (_attention.get()(*args, **kwargs), None)
)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, lambda mask_function, **_: _mask.get()(mask_function))


class TransformersDecoder:
    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config.get_text_config()
        self.context_length: int | None = getattr(self._config, "max_position_embeddings", None)

    def random_tokens(self, rows: int, length: int) -> Tensor:
        return random_tokens(self._model, (rows, length))

    def logits(self, tokens: Tensor) -> Tensor:
        return self._run(tokens, use_cache=False).logits

    def empty_cache(self) -> list[Tensor]:
        cache = self._run(self.random_tokens(1, 2), use_cache=True).get(cache_argument(self._model))
        kinds = {type(layer) for layer in getattr(cache, "layers", [None])}
        if not kinds or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            raise Declined("its state is not just keys and values")
        return [part[:, :, :0].clone() for layer in cache.layers for part in (layer.keys, layer.values)]

    def step(self, tokens: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]) -> list[Tensor]:
        # With no configuration, a layer with a window keeps every token too, so all have one length.
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        options = {"attention_mask": mask, "position_ids": positions, cache_argument(self._model): cache}
        logits = self._run(tokens, use_cache=True, **options).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]

    def attention_layers(self) -> list[AttentionLayer]:
        layers, keys = [], torch.arange(self.context_length or 2**16)
        last = keys[-2:, None]

        def last_rows(allows: Callable[..., Tensor]) -> Tensor:
            return allows(keys[0], keys[0], last, keys)[None, None]

        def note(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any) -> Tensor:
            window = 0 if attention_mask is None else int(attention_mask[0, 0, -1].sum())
            if not window or not torch.equal(attention_mask[0, 0], (keys <= last) & (keys > last - window)):  # type: ignore[index]
                raise Declined("its attention is not causal over a window")
            if extra := [
                name for name, held in options.items() if isinstance(held, Tensor) and held.is_floating_point()
            ]:
                raise Declined(f"its attention also takes {extra[0]}")
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            layers.append(AttentionLayer(scale, window if window < len(keys) else -1, options.get("softcap") or 0.0))
            return query.transpose(1, 2)

        tokens = self.random_tokens(1, 2)
        # Attention that is not replaced fails on those two rows of a mask, and so notes no layer.
        with self._replacing_attention(note, last_rows), contextlib.suppress(RuntimeError):
            self._run(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        return layers

    def run_with(
        self, attend: Attend, before_head: Callable[[Tensor], Tensor], tokens: Tensor, positions: Tensor
    ) -> Tensor:
        head = self._model.get_output_embeddings()
        with (
            self._replacing_attention(lambda *tensors, **_: attend(*tensors[:3]), lambda _: None),
            head.register_forward_pre_hook(lambda _, args: before_head(args[0]), prepend=True),
        ):
            mask = torch.ones_like(tokens)
            return self._run(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        generation = self._model.generation_config
        sizes = {
            name: getattr(self._config, name, None) for name in ("vocab_size", "hidden_size", "num_attention_heads")
        }
        tokens = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        search = {name: getattr(generation, name) for name in _SEARCH}
        return _given(sizes | tokens), _given(search)

    def save_client_files(self, folder: Path, tokenizer: Any) -> bool:
        self._model.config.to_json_file(folder / "config.json")
        self._model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer = self._own_tokenizer() if tokenizer is None else tokenizer
        return tokenizer is not None and bool(tokenizer.save_pretrained(folder))

    def _own_tokenizer(self) -> Any:
        """The one that came with the model, if it is on this machine."""
        source = self._model.name_or_path
        with contextlib.suppress(Exception):
            if source and transformers.utils.cached_file(source, "tokenizer_config.json", local_files_only=True):
                return transformers.AutoTokenizer.from_pretrained(
                    source, local_files_only=True, trust_remote_code=False
                )
        return None

    def _run(self, tokens: Tensor, **options: Any) -> Any:
        return self._model(input_ids=tokens, **accepted(self._model, return_dict=True, **options))

    @contextlib.contextmanager
    def _replacing_attention(self, attention: Callable[..., Tensor], mask: Callable[..., Any]) -> Iterator[None]:
        own, tokens = self._config._attn_implementation, (_attention.set(attention), _mask.set(mask))
        self._config._attn_implementation = _IMPLEMENTATION
        try:
            yield
        finally:
            self._config._attn_implementation = own
            _attention.reset(tokens[0])
            _mask.reset(tokens[1])


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
