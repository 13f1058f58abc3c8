"""Class names stay text in every format."""

import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from registry import fed

from deepml.metrics import ConfusionMatrix
from deepml.reports import SegmentationReport

NAMES = ["<b>a|b</b>", "50%_x & $y^$", '=SUM(1,"2")', "道路", "[x]\\", "two\nlines"]


@pytest.fixture(scope="module")
def report():
    target = np.tile([0, 1, 2, 3, 4, 4], (40, 1))
    return fed(SegmentationReport(6, class_names=NAMES), (target.clip(0, 3), target))


def test_text_lines_up(report):
    lines = str(report).splitlines()
    assert lines[0].split()[:4] == ["class", "IoU", "95%", "interval"]
    # All 40 images score alike, so 1 - 0.025 ** (1 / 40) of others may score 0, or 1.
    assert " ".join(lines[4].split()) == "道路 0.3333 [0.3040, 0.3921] 0.5000 40 40 0 0"
    assert lines[4].index("0.3333") + 2 == lines[1].index("1.0000")
    assert "1 class has no value, and is not shown." in lines
    assert lines[6].split()[:2] == ["mean", "0.6667"]
    assert "left out of the mean" in " ".join(lines)


def test_a_line_break_in_a_name_is_spelled_out():
    report = fed(SegmentationReport(6, class_names=NAMES), ([[5]], [[5]]))
    assert str(report).splitlines()[1].split()[:2] == ["two\\nlines", "1.0000"]
    assert len(report.to_dict()["classes"]) == 6


def test_markdown(report):
    firsts = [line[2:].split(" | ")[0].strip() for line in report.to_markdown().splitlines()[2:7]]
    assert firsts == [r"&lt;b&gt;a\|b&lt;/b&gt;", r"50%\_x &amp; \$y^\$", *NAMES[2:4], r"\[x\]\\"]


def test_latex(report):
    latex = report.to_latex()
    assert r"\textless{}b\textgreater{}a\textbar{}b\textless{}/b\textgreater{}" in latex
    assert r"50\%\_x \& \$y\textasciicircum{}\$" in latex
    assert r"{[}x]\textbackslash{}" in latex
    assert "\nIoU worst decile " in latex


def test_html(report):
    rows = ElementTree.fromstring(report._repr_html_()).findall("table/tbody/tr")
    assert [row[0].text for row in rows[:5]] == NAMES[:5]


def test_csv(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert [row["class"] for row in rows] == [*NAMES[:2], "'" + NAMES[2], *NAMES[3:], "mean"]
    assert [float(rows[3][key]) for key in ("iou", "dice_low", "pixels")] == pytest.approx(
        [1 / 3, 0.025 ** (1 / 40) / 2, 40]
    )


@pytest.mark.filterwarnings("ignore:Glyph")
def test_plots(report):
    bars, matrix = report.plot_classes()[1], report.plot_confusion()[1]
    assert [bar.get_width() for bar in bars.patches[:5]] == pytest.approx([1, 1, 1, 1 / 3, 0])
    assert matrix.images[0].get_array()[4].tolist() == [0, 0, 0, 1, 0, 0]
    for axes in (bars, matrix):
        axes.figure.canvas.draw()
        assert [label.get_text() for label in axes.get_yticklabels()] == NAMES


def test_an_absent_class_does_not_look_like_a_score_of_0(report):
    labels = report.plot_classes()[1].texts
    assert [(label.get_text(), label.xy[1]) for label in labels] == [("no score", 5)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", ["plot_classes", "plot_confusion"])
def test_long_names_leave_room_and_stay_apart(plot):
    names = [f"{'left ' * 20}{middle}{' kidney' * 20}" for middle in "ab"]
    report = fed(SegmentationReport(2, class_names=names), ([[0, 1]], [[0, 1]]))
    figure, axes = getattr(report, plot)()
    figure.canvas.draw()
    assert axes.get_position().width > 0.3
    assert len({label.get_text() for label in axes.get_yticklabels()}) == 2


def test_the_heat_map_of_large_counts_under_float16():
    report = fed(SegmentationReport(2), (np.arange(2**18)[None] % 2, np.zeros((1, 2**18), int)))
    torch.set_default_dtype(torch.float16)
    try:
        shares = report.plot_confusion()[1].images[0].get_array()
    finally:
        torch.set_default_dtype(torch.float32)
    assert shares[0].tolist() == [0.5, 0.5]


def test_150_class_names_do_not_overlap():
    metric = ConfusionMatrix(150, class_names=[f"class number {label}" for label in range(150)])
    figure, axes = fed(metric, (np.arange(150), np.arange(150))).plot()
    figure.canvas.draw()
    for ticks in (axes.get_xticklabels(), axes.get_yticklabels()):
        boxes = [tick.get_window_extent() for tick in ticks]
        assert len(boxes) == 150
        assert not any(a.overlaps(b) for a, b in zip(boxes, boxes[1:], strict=False))  # noqa: RUF007
