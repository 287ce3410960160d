import json
import math

import pytest
import torch
import transformers as hf

import qpass
from qpass import plan
from qpass.evidence.summary import stored_bytes
from tests.models import FAMILIES, tiny, tokens

DECODER = FAMILIES["qwen2"][1]
LLAMA_13B = {"parameters": 13e9, "layers": 40, "kv_heads": 40, "head_size": 128}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
# Data and search change no size, and take time.
QUICK = {"rounding": "nearest", "smoothing": None, "clip_search": False}


def built(kind, **fields):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **DECODER | fields)).eval()


def llava():
    vision = hf.CLIPVisionConfig(**VISION, image_size=16, patch_size=8)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**DECODER), image_token_index=2)
    return hf.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize(("bits", "size", "shown"), [(16, 26e9, "26.0 GB"), (4, 6.5e9, "6.5 GB")])
def test_weights_from_plain_numbers(bits, size, shown):
    result = plan(parameters=13e9, bits=bits)
    assert (result.weights, result.cache, result.total) == (size, 0, size)
    assert (result.dominant, result.crossover) == ("weights", None)
    assert shown in str(result)


def test_cache_from_plain_numbers():
    result = plan(**LLAMA_13B, bits=4, batch=8, tokens=4096)
    assert result.cache == 8 * 4096 * 40 * 2 * 40 * 128 * 2
    assert str(result).splitlines() == [
        "weights      6.5 GB  13,000,000,000 parameters, at 4 bits",
        "cache       26.8 GB  8 x 4,096 tokens at 16 bits",
        "total       33.3 GB  the cache dominates; the cache is the larger from 992 tokens a sequence",
    ]
    assert plan(**LLAMA_13B, batch=8, tokens=4096, kv_bits=4).cache == result.cache / 4
    assert [plan(**LLAMA_13B, bits=4, batch=8, tokens=n).dominant for n in (991, 992)] == ["weights", "cache"]


def test_a_large_model_takes_no_memory():
    result = plan({"model_type": "llama", "dtype": "float16"}, bits=16, tokens=1)  # Its defaults are Llama 7B's.
    assert (result.parameters, result.weights) == (6_738_415_616, 2 * 6_738_415_616)
    assert result.cache == 32 * 2 * 32 * 128 * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_float_weights_are_those_of_the_model(family):
    model = tiny(family)
    assert plan(model, tokens=0).weights == stored_bytes(model)


@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        (lambda: tiny("llama"), "w8a8"),
        (lambda: tiny("qwen2").bfloat16(), qpass.Recipe(4, group_size=32, symmetric=False, **QUICK)),
        (lambda: tiny("gpt2"), qpass.Recipe(3, "float", group_size=64, **QUICK)),
        (lambda: tiny("mixtral"), qpass.Recipe(4, group_size=32, overrides={"k_proj": "w8a16"}, **QUICK)),
        (llava, qpass.Recipe(**QUICK)),
    ],
    ids=["tied", "bfloat16", "transposed", "experts and an override", "vision tower"],
)
def test_quantized_weights_are_those_of_the_summary(build, recipe):
    model = build()
    assert plan(model, recipe).weights == pytest.approx(qpass.summary(qpass.quantize(model, recipe)).bytes, rel=1e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny("llama").bfloat16(),
        lambda: tiny("qwen3"),
        lambda: tiny("opt"),
        lambda: tiny("gemma3", **WINDOWS),
        lambda: tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
        lambda: built("falcon", multi_query=True),
        lambda: built("deepseek_v3", **LATENT, num_key_value_heads=4),
        llava,
    ],
    ids=["grouped", "head_dim", "opt", "windows", "dynamic rope", "one head", "latent", "nested"],
)
def test_cache_is_that_of_a_real_run(build):
    model = build()
    for length in (5, 20):
        with torch.no_grad():
            output = model(tokens(3, length), use_cache=True)
        cache = next(value for value in output.values() if isinstance(value, hf.Cache))
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        assert plan(model, batch=3, tokens=length).cache == held


def test_a_cache_of_windows_never_overtakes_and_an_encoder_has_none():
    assert plan(built("mistral", sliding_window=8)).crossover is None
    assert plan(tiny("bert")).cache == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (hf.T5Config(**FAMILIES["t5"][1]), "T5ForConditionalGeneration is an encoder-decoder"),
        (hf.MambaConfig(**DECODER), "MambaForCausalLM keeps a state"),
        (hf.JambaConfig(**DECODER, attn_layer_period=2, attn_layer_offset=1), "JambaForCausalLM keeps a state"),
    ],
    ids=["t5", "mamba", "jamba"],
)
def test_other_caches_are_refused_by_name(config, message):
    with pytest.raises(ValueError, match=f"{message}.*tokens=0"):
        plan(config)
    assert plan(config, tokens=0).weights > 0


def test_every_form_of_a_config_gives_one_plan(tmp_path):
    model = tiny("llama").bfloat16()
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "windows.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    before, state = model.config.to_dict(), torch.get_rng_state()
    forms = [model.config, json.loads(text), tmp_path, str(tmp_path / "config.json"), tmp_path / "windows.json"]
    assert {plan(form, "w4a8") for form in forms} == {plan(model, "w4a8")}
    assert model.config.to_dict() == before
    assert torch.equal(torch.get_rng_state(), state)


def test_dtype_sizes_what_stays_float():
    wide, narrow = (plan(tiny("llama"), dtype=dtype) for dtype in (None, torch.float16))
    assert wide.weights - narrow.weights == 2 * wide.parameters
    assert (wide.kv_bits, narrow.kv_bits, wide.cache) == (32, 16, 2 * narrow.cache)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model_type": "llama",}', "config.json is not JSON"),
        ('{"model_type": "llama"}'.encode("utf-16"), "config.json is not JSON in UTF-8"),
        (b"[]", "no model_type"),
        (b'{"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}', "'homemade'.*trust_remote_code"),
        (b'{"model_type": "llama", "hidden_size": "wide"}', "(?s)not a valid llama config.*hidden_size"),
        (b'{"model_type": "llama", "vocab_size": -1}', "No llama model can be built"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        plan(tmp_path)


def test_a_missing_file_or_another_object_is_not_taken_for_a_hub_name(tmp_path):
    for source in (tmp_path, "missing/config.json"):
        with pytest.raises(FileNotFoundError, match=r"config\.json"):
            plan(source)
    with pytest.raises(TypeError, match="parameters=13e9"):
        plan(13e9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a config"),
        ({"parameters": 1e9, "recipe": "w4a8"}, "bits= in place of a recipe"),
        ({"parameters": "13B"}, "parameters= must be a whole number"),
        ({"parameters": math.nan}, "parameters= must be a whole number"),
        ({"parameters": 1e9, "bits": 0}, "bits= must be a number above 0"),
        ({"parameters": 1e9, "dtype": torch.int8}, "dtype= must be a float type"),
        ({"parameters": 1e9, "tokens": 100}, "needs all of layers="),
        ({"parameters": 1e9, "layers": 2, "kv_heads": 2}, "needs all of layers="),
        ({**LLAMA_13B, "batch": 0}, "batch= must be a whole number of at least 1"),
        ({**LLAMA_13B, "tokens": 1.5}, "tokens= must be a whole number"),
        ({**LLAMA_13B, "kv_bits": True}, "kv_bits= must be a number"),
        ({"config": hf.LlamaConfig(**DECODER), "layers": 2}, "has its own layers"),
        ({"config": hf.LlamaConfig(**DECODER), "recipe": "w4a8", "bits": 4}, "not both"),
        ({"config": hf.LlamaConfig(**DECODER), "recipe": "w5"}, "Unknown recipe"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**arguments)
