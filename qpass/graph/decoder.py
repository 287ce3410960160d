"""What an exporter asks of a model that writes text a token at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

# From query, key and value as [batch, heads, length, size], to the result as [batch, length, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class AttentionLayer(NamedTuple):
    """Causal attention with nothing else to it."""

    scale: float
    window: int  # How many tokens each one sees, itself included; -1 for all.
    softcap: float  # 0 for none.


class Decoder(Protocol):
    """Caches are flat lists: each layer's keys, then its values. A method raises if the model does not fit it."""

    @property
    def context_length(self) -> int | None: ...

    def random_tokens(self, rows: int, length: int) -> Tensor: ...

    def logits(self, tokens: Tensor) -> Tensor:
        """With no cache and no padding."""

    def empty_cache(self) -> list[Tensor]:
        """Each is [1, heads, 0, size]."""

    def step(self, tokens: Tensor, mask: Tensor, positions: Tensor, past: list[Tensor]) -> list[Tensor]:
        """The logits and then the longer cache, by the model's own attention."""

    def attention_layers(self) -> list[AttentionLayer]: ...

    def run_with(
        self, attend: Attend, before_head: Callable[[Tensor], Tensor], tokens: Tensor, positions: Tensor
    ) -> Tensor:
        """The logits, with `attend` in place of each layer's attention."""

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's sizes and special tokens, and its defaults for generation."""

    def save_client_files(self, folder: Path, tokenizer: Any) -> bool:
        """Its configuration and tokenizer, as its library writes them. Returns whether there was a tokenizer."""
