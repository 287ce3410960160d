"""The speed benchmark's bookkeeping, on a tiny model and made-up figures. Nothing here depends on a clock."""

import argparse

import pytest
import torch
import transformers

from bench import jobs, reference, results, tables
from bench.jobs import DECODE, DECODE_STEPS, PREFILL, Job
from bench.runners import Compiled, Eager
from bench.schedule import in_groups


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)).eval()


@pytest.mark.parametrize("make_runner", [Eager, lambda model: Compiled(model, "eager")])
def test_forced_decoding_from_a_filled_cache_gives_the_logits_of_one_pass(model, make_runner):
    job = Job("decode", 2, DECODE.length)
    tokens = torch.randint(64, (job.batch, job.length + DECODE_STEPS + 1))
    tokens[1, : job.length - 2] = tokens[0, : job.length - 2]
    expected, runner, seen = reference.record(model, job, tokens).logits, make_runner(model), []

    def choose(logits):
        seen.append(logits.clone())
        return tokens[:, job.length + len(seen) - 1]

    runner.decode(job, tokens[:, : job.length], 5, lambda: False)
    runner.decode(job, tokens[:, : job.length], DECODE_STEPS + 1, lambda: False, choose)
    torch.testing.assert_close(torch.stack(seen[1:]), expected, atol=1e-3, rtol=1e-3)


def test_a_prefill_counts_the_head_once(model):
    counted = reference.record(model, Job("prefill", 1, 8), torch.randint(64, (3, 1, 8))).multiply_adds
    assert counted == 8 * 2 * (4 * 32 * 32 + 3 * 32 * 64) + 32 * 64


def test_rows_that_do_not_fit_together_go_in_groups():
    assert in_groups({"large": 8, "small": 1, "middle": 3}, room=10) == [["small", "middle"], ["large"]]


def test_ratios_are_over_the_fastest_peer_of_the_same_bits_and_name_the_untimed(tmp_path):
    prefill, decode = str(PREFILL), str(DECODE)
    rates = {
        "qpass w4a8 compiled": {prefill: [300], decode: [10, 90, 95]},
        "llama.cpp Q8_0": {prefill: [1000], decode: [1000]},
        "llama.cpp Q4_0": {prefill: [100], decode: [30]},
        "llama.cpp Q4_0 flash": {decode: [60]},
    }
    rows = {name: results.Row(rates=each) for name, each in rates.items()}
    results.Results("title", {}, [prefill, decode], rows).save(tmp_path / "run.json")
    printed = " ".join(tables.markdown(results.load(tmp_path / "run.json")).split())
    assert "| qpass w4a8 compiled | 3.00 | 1.50 |" in printed
    assert "| peers not timed | llama.cpp Q4_0 flash | |" in printed
    assert "did not finish" in printed


@pytest.mark.parametrize("text", ["decode", "decode-0x32", "decode-1x33", "prefill-2x512"])
def test_a_job_that_cannot_be_run_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        jobs.parse(text)
