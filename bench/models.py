"""The float32 models that are measured. `layers` cuts one short, for a quick trial."""

import torch
import transformers
from torch import nn

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = "lm_head"


def pretrained(name: str, layers: int | None = None) -> nn.Module:
    # Otherwise each load prints into the middle of a table.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shortened = {"num_hidden_layers": layers} if layers else {}
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **shortened)


def random_llama_1b(layers: int | None = None) -> nn.Module:
    """Llama-3.2-1B's shape, with the same random weights each time."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers or 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def in_bfloat16(model: nn.Module) -> nn.Module:
    """As `from_pretrained` would load it: `model.to` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def require_linear_layers(model: nn.Module) -> None:
    """For the peers that quantize only `nn.Linear`, and would score a model without any as perfect."""
    if not any(isinstance(module, nn.Linear) and name != HEAD for name, module in model.named_modules()):
        raise ValueError(f"This peer quantizes only nn.Linear, and the blocks of {type(model).__name__} have none")
