"""Tiny models for tests, with random norms and biases: a fresh model's ones and zeros hide every fault of folding."""

import itertools

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

VOCABULARY = 96
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, **_TOKENS, "intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 64}

FAMILIES = {
    "llama": (hf.LlamaForCausalLM, {**_DECODER, "tie_word_embeddings": True}),
    "qwen2": (hf.Qwen2ForCausalLM, _DECODER),
    "qwen3": (hf.Qwen3ForCausalLM, {**_DECODER, "head_dim": 32}),
    "gemma3": (hf.Gemma3ForCausalLM, {**_DECODER, "head_dim": 16, "query_pre_attn_scalar": 16}),
    "phi3": (hf.Phi3ForCausalLM, _DECODER),
    "olmo2": (hf.Olmo2ForCausalLM, _DECODER),
    "gpt_neox": (hf.GPTNeoXForCausalLM, {**_SIZES, **_TOKENS, "intermediate_size": 128}),
    "phi": (hf.PhiForCausalLM, _DECODER),
    "opt": (hf.OPTForCausalLM, {**_SIZES, **_TOKENS, "ffn_dim": 128, "word_embed_proj_dim": 64}),
    "opt_post_norm": (
        hf.OPTForCausalLM,
        {**_SIZES, **_TOKENS, "ffn_dim": 128, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    ),
    "gpt2": (hf.GPT2LMHeadModel, {**_SIZES, **_TOKENS, "n_positions": 64}),
    "bert": (hf.BertForMaskedLM, {**_SIZES, "intermediate_size": 128}),
    "mixtral": (hf.MixtralForCausalLM, {**_DECODER, "num_local_experts": 4}),
    "t5": (
        hf.T5ForConditionalGeneration,
        {**_SIZES, "d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}


def tiny(family, **changes):
    model_class, settings = FAMILIES[family]
    torch.manual_seed(0)
    return randomized(model_class(model_class.config_class(**{**settings, **changes})))


@torch.no_grad()
def randomized(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.copy_(
                0.2 * torch.randn_like(parameter) if "bias" in name else (0.5 * torch.randn_like(parameter)).exp()
            )
    return model.eval()


def tokens(rows=2, length=12, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def text_batches(count=4, rows=4, length=24):
    return [tokens(rows, length, seed=100 + index) for index in range(count)]


@torch.no_grad()
def logits(model, ids=None, **inputs):
    ids = tokens() if ids is None else ids
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    result = model(ids, **inputs)
    return getattr(result, "logits", result)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def coarseness(preset):
    """How many times an 8-bit preset's tolerance this one gets. Rounding errors are 16 times as large at 4 bits."""
    return {"w4a16": 6, "w4a8": 6, "w4a4": 9}.get(preset, 1)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return randomized(nn.Sequential(*layers[:-1]))


def uneven_rows(rows, width, seed=0):
    """Activations as real models have them: a few channels far larger than the rest."""
    sizes = (1.5 * torch.randn(width, generator=torch.Generator().manual_seed(width))).exp()
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)) * sizes


class OwnNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stretch, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.stretch + self.bias


class OwnBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = OwnNorm(width), OwnNorm(width)
        self.ask, self.offer, self.carry, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.widen = nn.Parameter(torch.randn(width, 2 * width) / width**0.5)
        self.narrow = nn.Parameter(torch.randn(width, 2 * width) / width**0.5)

    def forward(self, x):
        normed = self.before(x)
        q, k, v = (layer(normed).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.ask, self.offer, self.carry))
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        attention = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.merge((attention @ v).transpose(1, 2).flatten(2))
        return x + F.linear(F.relu(self.between(x) @ self.widen), self.narrow)


class OwnTransformer(nn.Module):
    """No name or class in it is one that a table of architectures would know."""

    def __init__(self, width=64):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, width)
        self.stack = nn.Sequential(OwnBlock(width), OwnBlock(width))
        self.last, self.guess = OwnNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, ids):
        return self.guess(self.last(self.stack(self.table(ids))))
