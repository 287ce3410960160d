"""The float32 models that are measured. `layers` cuts one short, for a quick trial."""

import torch
import transformers
from torch import nn

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
HEAD = "lm_head"
RANDOM_POOL = 2**24


def pretrained(name: str, layers: int | None = None, task: str = "CausalLM") -> nn.Module:
    # Otherwise each load prints into the middle of a table.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shortened = {"num_hidden_layers": layers} if layers else {}
    return getattr(transformers, f"AutoModelFor{task}").from_pretrained(name, dtype=torch.float32, **shortened)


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
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    _fill_randomly(model, config.initializer_range)
    return model.eval()


@torch.no_grad()
def _fill_randomly(model: nn.Module, deviation: float) -> None:
    """Copies from one pool of normal values, which is several times quicker than drawing each."""
    generator = torch.Generator().manual_seed(0)
    pool = (deviation * torch.randn(RANDOM_POOL, generator=generator)).repeat(2)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.fill_(1)
            continue
        for piece in parameter.view(-1).split(RANDOM_POOL):
            start = torch.randint(RANDOM_POOL, (), generator=generator)
            piece.copy_(pool[start : start + len(piece)])


def in_bfloat16(model: nn.Module) -> nn.Module:
    """As `from_pretrained` would load it: `model.to` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def require_linear_layers(model: nn.Module) -> None:
    """For the peers that quantize only `nn.Linear`, and would score a model without any as perfect."""
    if not any(isinstance(module, nn.Linear) and name != HEAD for name, module in model.named_modules()):
        raise ValueError(f"This peer quantizes only nn.Linear, and the blocks of {type(model).__name__} have none")
