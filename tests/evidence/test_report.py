import copy
import dataclasses
import math
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import qpass
from qpass.api import reporting
from qpass.evidence.report import Contents, axes, heat, render
from tests.models import mlp, text_batches, tiny, tokens, uneven_rows

ODD = '<script>alert("$x^2$")</script> 代码 & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sections, self._section = [], {}, "head"
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section = dict(attributes)["id"]

    def handle_data(self, text):
        self.sections[self._section] = " ".join([self.sections.get(self._section, ""), *text.split()]).strip()

    def with_class(self, name):
        return [own for _, own in self.tags if name in own.get("class", "").split()]

    def check(self):
        """It asks for nothing, and every mark has a place."""
        assert {"script", "img", "iframe", "a"}.isdisjoint(tag for tag, _ in self.tags)
        assert all(own.get("href", "data:").startswith("data:") and "src" not in own for _, own in self.tags)
        assert not re.search(r"url\(|@import", self.sections["head"])
        drawn = " ".join(own.get("style", "") + own.get("points", "") for _, own in self.tags)
        assert not re.search(r"nan|inf|None|-\d", drawn)
        return self


@pytest.fixture
def written(tmp_path):
    return lambda q, **options: Page(qpass.report(q, tmp_path / "r.html", **options).read_text("utf-8")).check()


@pytest.fixture
def network():
    return mlp(64, 64, 8)


def batches(first=10):
    return [uneven_rows(16, 64, seed) for seed in range(first, first + 4)]


def test_a_language_models_report_has_its_figures(written):
    model = tiny("llama", num_hidden_layers=1)
    q = qpass.quantize(model, "w8a8", calibration=text_batches(2), skip=["o_proj"])
    data = {"prose": [tokens(4, 48, 1)], "code": [tokens(4, 48, 2)]}
    gate = qpass.Gate(slices={"code": 0}, noise=0.01)
    page = written(q, reference=model, data={name: iter(own) for name, own in data.items()}, gate=gate)
    result = qpass.evaluate(q, model, data=data, layers=True)
    assert list(page.sections)[1:] == ["verdict", "figures", "layers", "ranges", "sensitivity", "size", "manifest"]
    assert page.sections["verdict"].startswith("Failed") and "slice 'code': KL is" in page.sections["verdict"]
    assert qpass.manifest(q).gate["status"] == "failed"
    for text in (f"KL divergence {result.kl:.3g}", f"code {result.slices['code'].kl:.3g}", "32-63", "weights alone"):
        assert text in page.sections["figures"]
    cells = {own["title"].split("\n")[0]: own for own in page.with_class("cell") if "title" in own}
    assert all(f"SQNR {layer.sqnr:.3g} dB" in cells[name]["title"] for name, layer in result.layers.items())
    assert "shade7" in cells[min(result.layers, key=lambda name: result.layers[name].sqnr)]["class"]
    assert "unrounded" in cells["model.layers.0.self_attn.o_proj"]["class"]
    assert f"Share {qpass.sensitivity(q, model, data=data).worst(1)[0]}" in page.sections["sensitivity"]


def test_the_stored_verdict_is_shown_and_marked_on_other_kernels(network, written):
    q = qpass.quantize(network)
    page = written(q)
    assert page.sections["verdict"].startswith("No gate was run") and "not been evaluated" in page.sections["figures"]
    verdict = qpass.Gate(kl=1).check(q, network, data=batches())
    page = written(q)
    assert page.with_class("passed") and f"{verdict.evaluation.kl:.3g}" in page.sections["figures"]
    q.forward = torch.compile(q.forward, backend="eager")
    page = written(q)
    assert not page.with_class("passed") and "passed, on other kernels" in page.sections["verdict"]


def test_stale_scales_give_a_failed_report(network, written):
    q, tuned = qpass.quantize(network), copy.deepcopy(network)
    tuned[0].weight.data += 0.01
    verdict = written(q, reference=tuned, data=batches(), gate=qpass.Gate()).sections["verdict"]
    assert verdict.startswith("Failed") and "reason stale scales" in verdict and "left out" in verdict


def test_a_users_names_stay_text(written):
    model = nn.Sequential()
    model.add_module(ODD, nn.Linear(64, 8))
    q, data = qpass.quantize(model), {ODD: batches()}
    comparison = qpass.compare(model, {ODD: q}, data=data, repeats=1)
    options = {"metrics": {ODD: lambda _: [1, 0, 1]}, "gate": qpass.Gate(), "comparison": comparison}
    page = written(q, reference=model, data=data, **options)
    assert all(ODD in page.sections[name] for name in ("verdict", "figures", "layers", "ranges", "sensitivity", "size"))
    assert f"{ODD} 0.667 0.667 0" in page.sections["figures"]


def test_an_exact_model_has_no_error_to_draw(written):
    model = nn.Linear(64, 8)
    model.weight.data = torch.randint(-1, 2, (8, 64)) * 127 / 128
    q = qpass.quantize(model, qpass.Recipe(activations="float", smoothing=None, rotation=None, centring=False))
    page = written(q, reference=model, data=[torch.ones(2, 64)])
    assert "KL divergence 0 " in page.sections["figures"] and "∞" in page.sections["layers"]


def test_a_classifier_with_convolutions(written):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)).eval()
    images, labels = torch.randn(40, 16, 4, 4), torch.arange(40) % 5
    q = qpass.quantize(model, "w8a8-static", calibration=[torch.randn(40, 16, 4, 4)], target="onnx")
    figures = written(q, reference=model, data=[(images, labels)]).sections["figures"]
    assert f"Accuracy {100 * (q(images).argmax(1) == labels).sum() / 40:.1f}%" in figures
    assert "Perplexity" not in figures
    assert "KL" not in written(q, data={"some": [(images, labels)]}).sections["figures"]


def test_figures_that_are_not_finite_are_drawn(network):
    q = qpass.quantize(network)
    result = qpass.evaluate(q, network, data={"one": batches()}, layers=True)
    broken = dataclasses.replace(result, kl=math.nan, slices={"one": dataclasses.replace(result, kl=math.inf)})
    layers = {
        name: dataclasses.replace(layer, sqnr=sqnr, ranges={"float": (math.nan,) * 3})
        for (name, layer), sqnr in zip(result.layers.items(), (math.nan, -math.inf), strict=True)
    }
    page = Page(render(Contents(qpass.manifest(q), broken.to_dict(), layers=layers))).check()
    assert "not finite" in page.sections["figures"] and "-∞" in page.sections["layers"]


def test_names_give_the_blocks_and_kinds():
    names = [f"body.{block}.{kind}" for block in (10, 2) for kind in ("attend.q", "mlp.0")]
    (grid,), loose = heat.layout([*names[:-1], "head"])
    assert (grid.stack, grid.blocks, loose) == ("body", ["2", "10"], ["head"])
    assert grid.rows == {"attend.q": ["body.2.attend.q", "body.10.attend.q"], "mlp.0": [None, "body.10.mlp.0"]}
    staged = [f"stages.{stage}.blocks.{block}.{kind}" for stage in (0, 1) for block in range(4) for kind in "qkv"]
    assert list(heat.layout(staged)[0][0].rows) == ["blocks.q", "blocks.k", "blocks.v"]
    grids, _ = heat.layout(map(str, range(300)))
    assert [name for grid in grids for name in grid.rows[""]] == list(map(str, range(300)))
    assert max(len(grid.blocks) for grid in grids) <= 40


def test_a_share_is_never_rounded_to_none_or_all():
    assert list(map(axes.percent, (0, 1e-5, 0.89, 0.99999, 1))) == ["0%", "0.001%", "89.0%", "99.99%", "100%"]


def test_axes_have_round_ticks_that_cover_their_values():
    assert axes.Axis.from_zero([0.7, None, math.inf]).ticks == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    assert axes.Axis.from_zero([0.7]).place(0.2) == 25
    assert axes.Axis.fitting([0, 0.001, 0.1]).is_log and not axes.Axis.fitting([0, 0.05, 0.1]).is_log
    assert axes.Axis.log([1.5, 30]).ticks == [1, 2, 5, 10, 20, 50]
    assert axes.Axis.log([0.1, 1000]).place(10) == 50 and axes.Axis.log([1]).place(0) == 0


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("missing/r.html", {}, "no folder"),
        (".", {}, "is a folder"),
        ("r.html", {"gate": "strict"}, "gate= takes a qpass.Gate"),
        ("r.html", {"gate": qpass.Gate(), "reference": None}, "pass reference="),
        ("r.html", {"sensitivity": qpass.Sensitivity({})}, "another model"),
        ("r.html", {"data": None}, "pass data="),
    ],
)
def test_bad_arguments_are_refused_before_the_work(network, tmp_path, monkeypatch, path, options, message):
    monkeypatch.setattr(reporting, "_measured", lambda *_: pytest.fail("It began"))
    (tmp_path / "r.html").write_text("earlier")
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        qpass.report(qpass.quantize(network), tmp_path / path, **{"reference": network, "data": batches()} | options)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_importing_qpass_imports_no_template_engine():
    subprocess.run([sys.executable, "-c", "import qpass, sys; assert 'jinja2' not in sys.modules"], check=True)
