"""`python -m qpass.demo`: quantize a small chat model, and show it beside its float self."""

import time
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table

import qpass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In two sentences, why is the sky blue?"
TEXT = """
A lighthouse keeper's day was ruled by the lamp. At dusk he climbed the stairs, trimmed the wick and wound the weights
that turned the lens. Every four hours through the night he wound them again, and wrote the state of wind and sea
in his log. In the morning he polished the brass and washed the salt from the windows, so that the beam would carry as
far as the day before.

Bread needs only flour, water, salt and yeast. The yeast feeds on sugars in the flour and gives off carbon dioxide,
which is trapped by a web of gluten. A slow rise in a cool room gives a better flavour than a quick one, because acids
have time to form. The oven sets the structure, and browns the crust once its surface has dried.

To find a word in a sorted list, compare it with the entry in the middle, and then search only the half that can still
hold it. Each step halves the list, so a million entries take about twenty comparisons:

def find(words, word):
    low, high = 0, len(words)
    while low < high:
        middle = (low + high) // 2
        if words[middle] < word:
            low = middle + 1
        else:
            high = middle
    return low

"Did you remember the tickets?" she asked, as the train pulled in. He searched one pocket and then the other, turned
pale, and finally found them in the book that he had been reading all morning.
"""
_PREFILL_TOKENS, _DECODE_TOKENS, _ROUNDS = 512, 32, 3


@torch.no_grad()
def _tokens_a_second(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Reading a prompt, and writing an answer."""
    start = time.perf_counter()
    model(ids[:, :_PREFILL_TOKENS], logits_to_keep=1)
    middle = time.perf_counter()
    model.generate(ids[:, :1], max_new_tokens=_DECODE_TOKENS, min_new_tokens=_DECODE_TOKENS, do_sample=False)
    return _PREFILL_TOKENS / (middle - start), _DECODE_TOKENS / (time.perf_counter() - middle)


def _answer(model: Any, tokenizer: Any) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=80, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    q = qpass.quantize(model)
    lost = qpass.evaluate(q, reference=model, data=[TEXT], tokenizer=tokenizer)
    summary = qpass.summary(q)

    ids = tokenizer(TEXT * 2, return_tensors="pt")["input_ids"]
    # The two take turns, so that a busy moment does not count against one of them.
    speeds = torch.tensor([[_tokens_a_second(each, ids) for each in (model, q)] for _ in range(_ROUNDS)])
    prefill, decode = speeds.median(0).values.T.tolist()

    table = Table("", "float32", "qpass w8a8", title=MODEL)
    table.add_row("size, MB", f"{summary.float_bytes / 1e6:.0f}", f"{summary.bytes / 1e6:.0f}")
    table.add_row("perplexity", f"{lost.reference_perplexity:.2f}", f"{lost.perplexity:.2f}")
    table.add_row("KL from float", "", f"{lost.kl:.4f}")
    table.add_row("top-1 agreement", "", f"{lost.top1:.1%}")
    for name, (before, after) in (("prefill", prefill), ("decode", decode)):
        table.add_row(f"{name}, tokens a second", f"{before:.0f}", f"{after:.0f} ({after / before:.1f}x)")
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(f"\n{QUESTION}\n{_answer(q, tokenizer)}")


if __name__ == "__main__":
    main()
