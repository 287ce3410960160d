"""Language models with their cache, against the PyTorch model run on each row alone, and in a real client."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

import qpass
from tests import models
from tests.exporters.runtime import Exported
from tests.models import relative_error

SHARP = {"initializer_range": 0.15}  # Attention that is far from even, so that a wrong position shows.
# Pads on the left, on the right, in the middle of a later step, and a step with nothing else.
MASK = torch.tensor([[1] * 14, [0] * 4 + [1] * 10, [1] * 3 + [0] * 4 + [1] * 7, [1] * 8 + [0, 1, 1, 0, 1, 1]])


def tiny(name, **changes):
    config = hf.AutoConfig.for_model(name, **{**models.FAMILIES["qwen2"][1], **SHARP, **changes})
    torch.manual_seed(0)
    return models.randomized(hf.AutoModelForCausalLM.from_config(config))


def in_steps(exported, ids, mask, steps):
    past = [torch.zeros(len(ids), shape[1], 0, shape[3]) for shape in list(exported.inputs.values())[2:]]
    logits, seen = [], 0
    for part in ids.split(steps, 1):
        seen += part.shape[1]
        result, *past = exported.run(part, mask[:, :seen], *past)
        assert {held.shape[2] for held in past} == {seen}
        logits.append(result)
    return torch.cat(logits, 1)


def assert_rows_as_alone(exported, quantized, mask, tolerance):
    ids = models.tokens(*mask.shape, seed=3)
    for row, real, actual in zip(ids, mask.bool(), in_steps(exported, ids, mask, [7, 4, 1, 1, 1]), strict=True):
        assert relative_error(actual[real], models.logits(quantized, row[None, real])[0]) < tolerance


@pytest.mark.parametrize(
    ("name", "changes", "turns_inside"),
    [
        ("qwen2", {}, 1),
        ("gpt2", {}, 0),
        ("glm", {"head_dim": 32}, 1),  # Neighbours are paired, in half of each head.
        ("qwen3", {"head_dim": 32}, 0),  # A norm lies between the projection and the rotation.
        (
            "gemma2",
            {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
            1,
        ),
        ("olmo", {"clip_qkv": 50.0}, 0),
    ],
)
def test_fused_attention_with_any_padding(export, name, changes, turns_inside):
    quantized = qpass.quantize(tiny(name, **changes), "w8a16", target="onnx")
    exported = export(quantized)

    assert exported.attributes("GroupQueryAttention", "do_rotary") == [turns_inside] * 2
    assert_rows_as_alone(exported, quantized, MASK, 1e-3)


@pytest.mark.parametrize(("name", "changes"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_standard_operators_only(export, name, changes):
    quantized = qpass.quantize(tiny(name, **changes), "w8a16", target="onnx")
    exported = export(quantized, standard_only=True)

    assert exported.is_standard
    assert_rows_as_alone(exported, quantized, MASK[:2] if changes else MASK, 1e-3)


def test_attention_that_cannot_be_replaced_still_has_a_cache(export):
    quantized = qpass.quantize(tiny("bloom"), "w8a16", target="onnx")
    exported = export(quantized)

    assert exported.report.notes[0].startswith("Attention is not fused")
    assert_rows_as_alone(exported, quantized, MASK, 1e-3)


def test_a_model_with_another_kind_of_state_has_no_cache(export, path):
    quantized = qpass.quantize(tiny("lfm2", layer_types=["conv", "full_attention"]), "w8a16", target="onnx")
    exported, ids = export(quantized), models.tokens(3, 9)

    assert exported.report.notes == ("No KV cache: its state is not just keys and values.",)
    assert exported.report.files == (path,)
    assert relative_error(exported(ids, torch.ones_like(ids)), models.logits(quantized, ids)) < 1e-3


@pytest.mark.parametrize(
    ("preset", "operator", "count"), [("w8a8-static", "MatMulIntegerToFloat", 9), ("w4a8", "MatMulNBits", 8)]
)
def test_integer_recipes(export, preset, operator, count):
    quantized = qpass.quantize(models.tiny("llama"), preset, calibration=models.text_batches(2), target="onnx")
    exported = export(quantized)

    assert (exported.operators[operator], exported.report.integer_products) == (count, 9)
    assert exported.operators["SkipSimplifiedLayerNormalization"] >= 3 and not exported.operators["Pow"]
    assert exported.code_shapes().count((64, models.VOCABULARY)) == 1
    assert_rows_as_alone(exported, quantized, MASK, 0.05)


def word_tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(32 + index): index for index in range(models.VOCABULARY)}, [])
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.mark.parametrize("standard_only", [False, True])
def test_onnxruntime_genai_writes_what_pytorch_does(tmp_path, standard_only):
    genai = pytest.importorskip("onnxruntime_genai")
    quantized = qpass.quantize(tiny("llama", eos_token_id=None), "w8a16", target="onnx")
    qpass.export_onnx(quantized, tmp_path / "new-0.5b", standard_only=standard_only)
    client, prompts = genai.Model(str(tmp_path / "new-0.5b")), models.tokens(2, 6)
    ragged = prompts.clone()
    ragged[1, 4:] = 0  # genai pads on the right.

    def generated(ids):
        parameters = genai.GeneratorParams(client)
        parameters.set_search_options(max_length=14, min_length=14, batch_size=len(ids))
        generator = genai.Generator(client, parameters)
        generator.append_tokens(ids.int().numpy())
        while not generator.is_done():
            generator.generate_next_token()
        return [generator.get_sequence(row)[6:].tolist() for row in range(len(ids))]

    def expected(ids):
        return quantized.generate(ids[None], max_new_tokens=8, suppress_tokens=[0])[0, len(ids) :].tolist()

    assert generated(prompts[:1]) == [expected(prompts[0])]
    assert generated(ragged) == [expected(prompts[0]), expected(prompts[1, :4])]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_folder_keeps_others_files_and_survives_a_failure(tmp_path, monkeypatch):
    path, first = tmp_path / "int8.onnx", qpass.quantize(models.tiny("llama", num_hidden_layers=1), target="onnx")
    (tmp_path / "config.json").write_text("The user's own")
    report = qpass.export_onnx(first, path, tokenizer=word_tokenizer())
    earlier = contents(tmp_path)

    assert report.notes == ("Not written, as files from elsewhere have their names: config.json.",)
    assert (
        {file.name for file in report.files}
        == earlier.keys() - {"config.json"}
        >= {"tokenizer.json", "genai_config.json"}
    )
    exported = Exported(path)
    Path(f"{path}.optimized").unlink()
    past = ["batch", 2, "past_length", 16]
    assert exported.inputs == {
        **{"input_ids": ["batch", "length"], "attention_mask": ["batch", "total_length"]},
        **{"past_key_values.0.key": past, "past_key_values.0.value": past},
    }
    assert exported.outputs == ["logits", "present.0.key", "present.0.value"]

    def failing_at_the_last_step(source, destination, replace=Path.replace):
        if destination.name.endswith(".onnx"):
            raise OSError("The disk is full")
        return replace(source, destination)

    second = qpass.quantize(models.tiny("llama", num_hidden_layers=1, num_key_value_heads=1), target="onnx")
    for destination in (path, tmp_path / "new"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
            patch.setattr(Path, "replace", failing_at_the_last_step)
            qpass.export_onnx(second, destination)
        assert contents(tmp_path) == earlier

    qpass.export_onnx(second, path)
    assert json.loads((tmp_path / "genai_config.json").read_text())["model"]["decoder"]["num_key_value_heads"] == 1
    assert (tmp_path / "config.json").read_text() == "The user's own"

    (tmp_path / "generation_config.json").write_text("Changed by the user")
    qpass.export_onnx(second, path, kv_cache=False)
    assert contents(tmp_path).keys() == {"int8.onnx", "config.json", "generation_config.json"}


def test_a_query_that_numbers_its_own_tokens_keeps_its_attention(export):
    model = tiny("llama", num_hidden_layers=1)
    quantized = qpass.quantize(model, "w8a16")
    # It starts after the trial's last position, so only the graph shows it.
    late = lambda _, args, query: query * (1 + (torch.arange(query.shape[1]) // 20))[:, None]  # noqa: E731
    quantized.model.layers[0].self_attn.q_proj.register_forward_hook(late)
    assert "numbers its tokens by itself" in export(quantized).report.notes[0]
