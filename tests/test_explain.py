"""The page of `mlc explain`, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest

from mlc.runtime import timing
from mlc.tools import cli
from mlc.tools.commands import explain

playwright = pytest.importorskip("playwright.sync_api")

NAME = "</script><img src=x onerror='ran=1'>"
MODEL = f"""\
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)
        self.register_buffer({NAME!r}, torch.ones(64))

    def forward(self, x):
        first = F.layer_norm(x, [64])  # {NAME}
        wide = F.gelu(self.up(first))
        narrow = self.down(wide)
        second = F.layer_norm(narrow, [64])
        turned = second.T
        return torch.special.i0(turned.float().T * 2) * getattr(self, {NAME!r})

def build():
    return Model().half(), (torch.randn(32, 64).half(),)
"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        path = shutil.which("chromium") or driver.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("needs Chromium, which `make browser` could not install")
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (file := tmp_path_factory.mktemp("a & b") / "model.py").write_text(MODEL)
    return f"{file}:build"


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "page.html"
    assert cli.main(["explain", model, "--device", "cpu", "-o", str(file)]) == 0
    return file


@pytest.fixture
def visit(browser):
    """Opens a file, and checks in the end that it fetched nothing and that no script failed."""
    page, trouble = browser.new_page(viewport={"width": 1600, "height": 900}), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))
    yield lambda file: page.goto(file.as_uri()) and page
    page.close()
    assert not trouble


def hits(page, part):
    return "\n".join(page.locator(f"#{part} :is(div, tr).hit").all_text_contents())


def test_a_source_line_leads_to_every_level(visit, written):
    page = visit(written)
    page.locator("#source div.code div", has_text="wide = ").click()
    for pane in ("graph", "fused", "tiled", "host"):
        assert "gelu(" in hits(page, pane) and "reduce" not in hits(page, pane)
    assert re.fullmatch(r"matmul_gelu\w+\.cu", page.locator("#emitted .hit > h3").inner_text())
    page.check("input[value=host]")
    for pane in ("graph", "fused", "host", "emitted"):
        playwright.expect(page.locator(f"#{pane} .current")).to_be_in_viewport()
    before = page.locator("#graph .current").inner_text()
    page.click("#graph h2 button")
    assert page.locator("#graph .current").inner_text() != before
    page.keyboard.press("Escape")
    assert page.locator(".hit").count() == 0


def test_an_op_of_a_kernel_leads_back_to_its_line(visit, written):
    page = visit(written)
    page.locator("#fused .code div", has_text="map gelu").click()
    assert hits(page, "source").strip() == "wide = F.gelu(self.up(first))"
    page.locator("#source .code div", has_text="turned = ").click()
    assert "fused.call" in hits(page, "fused"), "a view is a part of its user"


def test_equal_kernels_keep_their_own_lines(visit, tmp_path):
    ops = [
        f'%x{n + 1} = graph.matmul %x{n}, %x0 : f16[64, 64] loc("{tmp_path}/secret":{n + 1}:0)'
        for n in range(2)
    ]
    text = "\n".join(["mlc.func @main(%x0: f16[64, 64]) {", *ops, "mlc.return %x2", "}"])
    (tmp_path / "m.mlir").write_text(text)
    (tmp_path / "secret").write_text("password\npassword\n")
    assert cli.main(["explain", str(tmp_path / "m.mlir"), "-o", str(tmp_path / "m.html")]) == 0
    page = visit(tmp_path / "m.html")
    page.locator("#fused .code div", has_text="fused.call").nth(1).click()
    assert page.locator("#source .hit").get_attribute("data-line") == "2"
    assert "password" not in page.content(), "only Python files are quoted"


def test_the_tabs_explain_fusion_fallbacks_and_memory(visit, written):
    page = visit(written)
    page.click("nav [value=unfused]")
    row = page.locator("#unfused tr", has_text=re.compile("model.py:12.*model.py:13"))
    assert "loads its operands from memory" in row.inner_text()
    row.press("Enter")
    assert "self.up" in hits(page, "source") and "self.down" in hits(page, "source")
    page.click("nav [value=externs]")
    page.locator("#externs tr", has_text="A fallback").click()
    assert "special.i0" in hits(page, "source") and "mlc.extern" in hits(page, "fused")
    page.click("nav [value=arena]")
    boxes = [rect.bounding_box() for rect in page.locator("#arena rect").all()]
    assert len(boxes) == 3 and boxes[1]["height"] == pytest.approx(2 * boxes[0]["height"], abs=2)
    page.locator("#arena rect").nth(1).click()
    assert "wide = " in hits(page, "source")


def test_names_stay_text(visit, written):
    page = visit(written)
    assert NAME in page.inner_text("#source") and NAME in page.inner_text("#graph")
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None


def test_the_roofline_has_each_kernel(visit, model, device, tmp_path, monkeypatch):
    if device == "cpu":  # The emulator's times stand in for a GPU's.
        monkeypatch.setattr(explain, "_can_time", lambda device: True)
        monkeypatch.setattr(timing, "roofs", lambda _: {"bytes": 3e12, "flops": 7e14})
    assert cli.main(["explain", model, "--device", device, "-o", str(tmp_path / "p.html")]) == 0
    page = visit(tmp_path / "p.html")
    assert re.search(r"\d%", page.locator("#kernels tr", has_text="matmul_gelu").inner_text())
    page.click("nav [value=roofline]")
    assert page.locator("circle").count() == page.locator("#kernels [data-origins]").count()
    page.locator("circle", has_text="matmul_gelu").dispatch_event("click")
    assert "wide = " in hits(page, "source")
