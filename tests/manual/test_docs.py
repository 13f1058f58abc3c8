"""The examples in the README and the manual, and the demo."""

import re
import runpy
import sys

import pytest
from project import ROOT, blocks

from deepml.__main__ import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NUMBER = r"\d+(?:\.\d+)?"


# The recipes need other libraries, and have tests of their own.
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") and page.name != "recipes.md"]


def parted(text):
    return re.sub(NUMBER, "#", text).split(), list(map(float, re.findall(NUMBER, text)))


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda p: p.name)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, code = {"__name__": "example"}, ""
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M
    ):
        if language == "python":
            exec(compile(code := block, page.name, "exec"), names)
        elif language == "sh" and "risks.csv" in block:
            assert [main(line.split()[1:]) for line in block.splitlines()] == [0] * 5
            printed = capsys.readouterr().out
            assert re.search(
                r"auroc: b - a.*b is better.*tabular.*Clopper and Pearson", printed, re.S
            )
        elif language == "text":
            # Training rounds differently from one CPU to the next.
            tolerance = 0.02 if "trainer." in code else 0
            (text, numbers), wanted = parted(capsys.readouterr().out), parted(block)
            assert (text, numbers) == (wanted[0], pytest.approx(wanted[1], abs=tolerance, rel=0))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_ci_runs_the_readmes_test_command():
    (command,) = [block for block in blocks(PAGES[0], "sh") if "-s tests" in block]
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["digits.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "docs/examples/digits.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(rf"val_accuracy ({NUMBER})", printed)[1]) > 0.9
    final_iou = re.search(rf"val_iou ({NUMBER})", printed)[1]
    assert float(final_iou) > 0.7
    assert f"Mean IoU: {final_iou}" in printed
    assert (tmp_path / "history.png").exists()
    assert list(tmp_path.glob("segment/events.*"))
    # The files score as the tensors did.
    from_tensors, from_files = re.findall(r"^Digit 7 from \w+: +(.*)", printed, re.M)
    assert from_tensors == from_files
    assert printed.endswith(f"{tmp_path / 'scores/report.html'}\n")
    assert (tmp_path / "scores/report.html").exists()
