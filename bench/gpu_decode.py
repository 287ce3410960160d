"""Whole-model decode at batch 1, in 4 bits against bfloat16: `python -m bench.gpu_decode`."""

import argparse
import statistics
import sys
import time

import torch
import transformers
from torch import Tensor, nn

from bench.gpu_sites import FORMATS, random_site
from qpass.backend import compile_graph
from qpass.nn import PackedStore, QuantizedWeight

BLOCKS, VOCABULARY = 32, 128256
PROMPT_TOKENS, STEPS = 32, 224
REPEATS = 5


def random_llama(blocks: int) -> nn.Module:
    """Llama-3-8B's shape. With fewer blocks the vocabulary shrinks alike, so that the head keeps its share."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY * blocks // BLOCKS,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def give_random_codes(model: nn.Module, name: str) -> None:
    """The stores that `qpass.quantize` would bind, without the time that it takes to round."""
    sites = [(name.replace("w4", "w8").replace("a4", "a8"), [model.lm_head])]
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        sites += [(name, [attention.q_proj, attention.k_proj, attention.v_proj]), (name, [attention.o_proj])]
        sites += [(name, [mlp.gate_proj, mlp.up_proj]), (name, [mlp.down_proj])]
    for site_format, layers in sites:
        outputs = sum(layer.out_features for layer in layers)
        store = PackedStore(random_site(site_format, outputs, layers[0].in_features), model.dtype)
        layers[0].add_module("weight_store", store)
        start = 0
        for layer in layers:
            del layer.weight
            layer.weight = QuantizedWeight(store, start, layer.out_features)
            start += layer.out_features


@torch.no_grad()
def milliseconds_a_token(model: nn.Module, backend: object) -> float:
    """Greedy steps over a static cache. The tokens stay on the device, so the host never waits between steps."""
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT_TOKENS + STEPS)

    def step(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    torch.compiler.reset()
    compiled = torch.compile(step, backend=backend, mode="reduce-overhead", fullgraph=True, dynamic=False)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device)
    times = []
    for _ in range(1 + REPEATS):  # The first compiles.
        cache.reset()
        token = step(prompt)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            token = compiled(token).clone()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:]) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_decode", description=__doc__)
    parser.add_argument("--blocks", type=int, default=BLOCKS, choices=range(1, BLOCKS + 1), metavar="1..32")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["w4a16", "w4a8"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("bench.gpu_decode needs a CUDA GPU, and found none.")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'format':10}{'ms a token':>12}{'ratio':>7}", flush=True)
    for name in ("bfloat16", *options.formats):
        with torch.device("cuda"):
            model = random_llama(options.blocks)
            if name in FORMATS:
                give_random_codes(model, name)
        if name in FORMATS:
            taken = milliseconds_a_token(model, compile_graph)
        else:
            baseline = taken = milliseconds_a_token(model, "inductor")
        print(f"{name:10}{taken:12.3f}{baseline / taken:7.2f}", flush=True)


if __name__ == "__main__":
    main()
