"""With rounding switched off, a rewritten model equals the original, or the rewrite is declined with its reason."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpass
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.basis import Change
from qpass.passes import fold_scales, learn_rotations
from tests.models import (
    FAMILIES,
    OwnTransformer,
    logits,
    mlp,
    randomized,
    relative_error,
    text_batches,
    tiny,
    tokens,
    uneven_rows,
)

UNROUNDED = qpass.Recipe(weight_bits=None, activations="float", smoothing=0.5, fold_scales=True)
FOLDED = dataclasses.replace(UNROUNDED, rotation="folded")
FULL = dataclasses.replace(UNROUNDED, rotation="full")


def rewritten(model, recipe=UNROUNDED, **options):
    q = qpass.quantize(model, recipe, calibration=text_batches(2), **options)
    assert relative_error(logits(q), logits(model)) < 2e-5
    return q


def story(q, name):
    """What the summary says of the one layer whose name ends so."""
    (layer,) = [layer for layer in qpass.summary(q).layers.values() if f".{layer.name}".endswith(f".{name}")]
    return "; ".join((*layer.rewrites, *layer.remarks))


class Wired(nn.Module):
    """A norm and three layers, connected by the subclass's `forward`."""

    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.a, self.b, self.c = (nn.Linear(width, width) for _ in range(3))
        randomized(self)


def rewritten_rows(model, recipe=UNROUNDED, width=32):
    q, x = qpass.quantize(model, recipe, calibration=[uneven_rows(100, width)]), uneven_rows(9, width, seed=1)
    with torch.no_grad():
        assert relative_error(q(x), model(x)) < 2e-5
    return q


@pytest.mark.parametrize("recipe", [UNROUNDED, FOLDED, FULL], ids=["online", "folded", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_function_on_paths_that_were_not_traced(family, recipe):
    model = tiny(family)
    q = rewritten(model, recipe)
    ids, mask = tokens(3, 9, seed=5), (torch.arange(9) >= torch.tensor([[0], [2], [5]])).long()
    padded = [logits(each, ids, attention_mask=mask)[mask.bool()] for each in (q, model)]
    assert relative_error(*padded) < 2e-5
    if family != "t5":
        vectors = torch.randn(1, 4, model.get_input_embeddings().weight.shape[1])
        assert relative_error(q(inputs_embeds=vectors).logits, model(inputs_embeds=vectors).logits) < 2e-5
    if model.can_generate():
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        steps = [torch.stack(each.generate(ids, attention_mask=mask, **options).logits) for each in (q, model)]
        assert relative_error(*steps) < 2e-5


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_a_learned_rotation_keeps_the_function(family, monkeypatch):
    # Learned for 4 bits, and then applied with nothing rounded.
    terms = learn_rotations._terms
    coarse = functools.partial(dataclasses.replace, input_grid=ActivationGrid(4))
    monkeypatch.setattr(learn_rotations, "_terms", lambda site, sample: terms(coarse(site), sample))
    monkeypatch.setattr(learn_rotations, "_is_rounded", lambda site: True)
    model = tiny(family, hidden_size=96, num_attention_heads=6)
    learned, fixed = (rewritten(model, dataclasses.replace(FULL, rotation=kind)) for kind in ("learned", "full"))
    assert qpass.summary(learned).count("rotation learned") >= 6
    name = next(name for name in fixed.state_dict() if name.endswith("input_rotation"))
    assert relative_error(learned.state_dict()[name], fixed.state_dict()[name]) > 0.1


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_hidden_states_keep_their_basis_by_default(family):
    model = tiny(family)
    ours, theirs = (each(tokens(), output_hidden_states=True).hidden_states for each in (rewritten(model), model))
    assert max(map(relative_error, ours, theirs)) < 2e-5


@pytest.mark.parametrize(
    ("family", "layer", "expected"),
    [
        ("llama", "0.self_attn.q_proj", "folded into model.layers.0.input_layernorm"),
        ("llama", "0.self_attn.o_proj", "folded into model.layers.0.self_attn.v_proj"),  # Grouped-query heads.
        ("llama", "0.mlp.down_proj", "folded into model.layers.0.mlp.up_proj"),
        ("llama", "lm_head", "its weight is tied"),
        ("gemma3", "0.mlp.up_proj", "folded into model.layers.0.pre_feedforward_layernorm"),  # 1 + w.
        ("phi3", "0.self_attn.o_proj", "folded into model.layers.0.self_attn.qkv_proj"),
        ("phi3", "0.mlp.down_proj", "folded into model.layers.0.mlp.gate_up_proj"),
        ("gpt_neox", "0.attention.dense", "folded into gpt_neox.layers.0.attention.query_key_value"),
        ("phi", "0.mlp.fc1", "folded into model.layers.0.input_layernorm"),  # Beside attention.
        ("gpt2", "0.attn.c_attn", "folded into transformer.h.0.ln_1"),  # Stored [in, out], behind a norm with a bias.
        ("gpt2", "0.attn.c_proj", "folded into transformer.h.0.attn.c_attn"),
        ("opt", "0.fc2", "folded into model.decoder.layers.0.fc1"),  # Through ReLU.
        ("opt_post_norm", "0.fc1", "also read by `add`"),
        ("bert", "0.intermediate.dense", "also read by `add`"),
        ("qwen2", "lm_head", "also read by the model's output"),
        ("olmo2", "0.self_attn.q_proj", "does not come straight from a norm or a projection"),
    ],
)
def test_where_scales_go(family, layer, expected):
    assert expected in story(rewritten(tiny(family)), layer)


def test_a_fold_really_moves_the_scales():
    model = tiny("llama")
    norms = [each.model.layers[0].input_layernorm.weight for each in (model, rewritten(model))]
    assert relative_error(*norms) > 0.1
    unfolded = rewritten(model, dataclasses.replace(UNROUNDED, fold_scales=False))
    assert torch.equal(unfolded.model.layers[0].input_layernorm.weight, norms[0])


def test_eager_attention_folds_too():
    q = rewritten(tiny("llama", attn_implementation="eager"), FOLDED)
    assert "rotation folded (attention heads)" in story(q, "0.self_attn.o_proj")


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt_neox", "opt", "gpt2", "t5"])
def test_rotations_fold_in_pre_norm_models(family):
    rewrites = [layer.rewrites for layer in qpass.summary(rewritten(tiny(family), FOLDED)).layers.values()]
    assert sum("rotation folded (residual stream)" in each for each in rewrites) >= 4
    assert sum("rotation folded (attention heads)" in each for each in rewrites) >= 2


@pytest.mark.parametrize("family", ["gemma3", "olmo2", "bert", "mixtral"])
def test_a_stream_that_cannot_rotate_says_why(family):
    assert "The residual stream is not rotated: " in qpass.summary(rewritten(tiny(family), FOLDED))


def test_a_hand_written_transformer_gets_every_rewrite():
    q = rewritten(randomized(OwnTransformer()), FOLDED)
    assert story(q, "1.ask") == "rotation folded (residual stream); smoothed 0.5; folded into stack.1.before.stretch"
    assert story(q, "1.merge") == "rotation folded (attention heads); smoothed 0.5; folded into stack.1.carry"
    assert "folded into stack.1.widen" in story(q, "1.narrow")


def test_a_norm_that_also_feeds_a_router():
    class Routed(Wired):
        def forward(self, x):
            h = self.norm(x)
            return self.a(h) * self.b(h).softmax(-1).topk(1).values

    q = rewritten_rows(Routed())
    assert "also read by `linear`" in story(q, "a")
    assert "router" in story(q, "b")


def test_a_value_times_itself():
    class Squared(Wired):
        def forward(self, x):
            h = self.a(x)
            return self.b(h * h)

    assert "also read by `mul`" in story(rewritten_rows(Squared()), "b")


def test_one_module_called_twice():
    class Twice(Wired):
        def forward(self, x):
            return self.c(self.norm(self.b(self.a(self.a(self.norm(x)).relu()))))

    q = rewritten_rows(Twice())
    assert all("more than once" in story(q, name) for name in "abc")


def test_two_modules_sharing_a_weight():
    model = mlp(32, 32, 32, 32)
    model[2].weight = model[0].weight
    q = rewritten_rows(model)
    assert "tied" in story(q, "2") and "tied" in story(q, "4")
    assert q[0].weight.store is q[2].weight.store


def test_a_weight_read_along_both_axes_stays_float():
    class TiedAutoencoder(Wired):
        def forward(self, x):
            return self.b(F.linear(self.a(x).tanh(), self.a.weight.T))

    assert story(rewritten_rows(TiedAutoencoder()), "a") == "read along both of its axes"


@pytest.mark.parametrize("width", [576, 960, 13696, 100, 7])
def test_any_width_is_rotated(width):
    model = mlp(width, 24, 8)
    assert "rotated online" in story(rewritten_rows(model, width=width), "0")


def test_a_branch_that_was_not_traced_stays_right():
    class Branching(Wired):
        def forward(self, x, with_features=False):
            h = self.norm(x)
            y = self.c(self.b(self.a(h)))
            return y + h if with_features else y

    model, x = Branching(), uneven_rows(5, 32)
    q = rewritten_rows(model)
    assert "has branches" in story(q, "a")
    assert relative_error(q(x, with_features=True), model(x, with_features=True)) < 2e-5


def test_another_entry_point_stays_right():
    class Encoder(Wired):
        def forward(self, x):
            return self.c(self.b(self.a(self.encode(x))))

        def encode(self, x):
            return self.norm(x)

    model, x = Encoder(), uneven_rows(5, 32)
    assert torch.equal(rewritten_rows(model).encode(x), model.encode(x))


def test_a_cross_attention_branch_that_was_not_traced_stays_right():
    model = tiny("gpt2", add_cross_attention=True)
    memory = torch.randn(2, 5, 64)
    results = [logits(each, encoder_hidden_states=memory) for each in (rewritten(model, FOLDED), model)]
    assert relative_error(*results) < 2e-5


def test_a_users_hook_sees_what_it_saw():
    model, seen = tiny("llama"), []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda module, args, output: seen.append(output))
    q = rewritten(model, FOLDED)
    assert "a hook on model.layers.0.input_layernorm" in story(q, "0.self_attn.q_proj")
    assert relative_error(seen[-2], seen[-1]) < 2e-5


def test_a_skipped_layer_absorbs_nothing():
    model = tiny("llama")
    q = rewritten(model, FOLDED, skip=["up_proj", "input_layernorm"])
    for name, parameter in model.named_parameters():
        if "up_proj" in name or "input_layernorm" in name:
            assert torch.equal(q.get_parameter(name), parameter)


def test_a_wrong_fold_is_caught_and_undone(monkeypatch):
    monkeypatch.setattr(fold_scales, "Change", lambda factor, *rest: Change(factor ** len(rest), *rest))
    assert "changed its float result" in story(rewritten(tiny("llama")), "0.self_attn.q_proj")


def test_a_reader_outside_the_graph_is_caught_on_the_live_model():
    class ThroughNumpy(Wired):
        def forward(self, x):
            h = self.norm(x)
            return self.c(self.b(self.a(h))) + torch.tensor(h.tolist())

    assert "changed the model's float output" in story(rewritten_rows(ThroughNumpy()), "a")


def test_a_zero_gain_does_not_spoil_the_rotation():
    model = tiny("gpt2")
    model.transformer.h[0].ln_1.weight.data[3] = 0
    rewritten(model, FOLDED)


def test_a_plain_module_is_not_folded_unless_asked():
    model, x = mlp(32, 32, 32), uneven_rows(5, 32)
    q = rewritten_rows(model, dataclasses.replace(UNROUNDED, fold_scales="auto"))
    assert relative_error(q[0](x), model[0](x)) < 2e-5
    assert "fold_scales=True" in qpass.summary(q)
    assert "folded into" in qpass.summary(qpass.quantize(tiny("llama")))


def test_hidden_states_keep_their_basis_with_a_users_example():
    model = tiny("qwen2")
    q = rewritten(model, example_inputs=tokens())
    assert relative_error(*(each.model(tokens()).last_hidden_state for each in (q, model))) < 2e-5


@dataclasses.dataclass
class Features:
    values: torch.Tensor


def add_if_given(h, extra):
    return h if extra is None else h + extra


class Returned(Wired):
    def forward(self, x):
        h = self.norm(x)
        return self.c(self.b(self.a(h))), Features(h)


class Kept(Wired):
    def forward(self, x):
        self.features = self.norm(x)
        return self.c(self.b(self.a(self.features)))


class Helped(Wired):
    def forward(self, x, extra=None):
        return self.c(self.b(self.a(add_if_given(self.norm(x), extra))))


@pytest.mark.parametrize(("kind", "reason"), [(Returned, "output"), (Kept, "keeps it"), (Helped, "has branches")])
def test_readers_that_are_easy_to_miss(kind, reason):
    model = kind()
    q = qpass.quantize(model, UNROUNDED, calibration=[uneven_rows(100, 32)])
    assert reason in story(q, "a")
    assert torch.equal(q.norm.weight, model.norm.weight)
