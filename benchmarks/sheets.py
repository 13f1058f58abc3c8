"""`deepml score` on a CSV, against reading it with Python's csv module. Needs Linux."""

import contextlib
import csv
import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import folders
from benchmarks.timing import print_table
from deepml.__main__ import main
from deepml.reports.report import Report

ROWS = 10**6
TASKS = {
    "10 labels": "--truth label --pred guess",
    "10 labels, with ids": "--truth label --pred guess --id file",
    "Binary scores, with ids": "--truth ill --scores p --id file",
    "Regression, with ids": "--truth ill --pred p --regression --id file",
}


def write(path, rows):
    random = np.random.default_rng(0)
    true, p = random.integers(10, size=rows), random.random(rows).round(6)
    guess = np.where(random.random(rows) < 0.9, true, random.integers(10, size=rows))
    columns = random.permutation(rows), true, guess, (random.random(rows) < p) * 1, p
    lines = map("img_{:07}.png,class {},class {},{},{}\n".format, *(c.tolist() for c in columns))
    path.write_text("file,label,guess,ill,p\n" + "".join(lines))


def reading(path):
    start = time.process_time()
    with path.open(newline="") as file:
        list(csv.reader(file))
    return time.process_time() - start


def scoring(path, options):
    """The seconds until the report is fed, and those that its scores and intervals take."""
    marks, to_dict = [time.process_time()], Report.to_dict

    def marked(report):
        marks.append(time.process_time())
        return to_dict(report)

    with mock.patch.object(Report, "to_dict", marked), contextlib.redirect_stdout(io.StringIO()):
        assert not main(["score", str(path), *options.split()])
    return np.diff([*marks, time.process_time()])


def peak(path, rows):
    write(path, rows)
    options = TASKS["10 labels, with ids"].split()
    *_, kilobytes = folders.timed("-c", folders.OURS, "score", path, *options, "--json")
    return f"{int(kilobytes) / 1000:.0f}"


def run():
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "results.csv")
        write(path, 100)
        scoring(path, TASKS["10 labels"])  # Imports what the command needs.
        peaks = [peak(path, rows) for rows in (ROWS // 10, ROWS // 2, ROWS)]
        rows = [["Only read, by csv.reader", f"{reading(path):.1f}", ""]]
        for title, options in TASKS.items():
            rows.append([title, *(f"{seconds:.1f}" for seconds in scoring(path, options))])
    print_table("A million rows, in CPU seconds", ["Task", "Read and fed", "Intervals"], rows)
    print_table("Peak memory", ["Rows", "100,000", "500,000", "1,000,000"], [["MB", *peaks]])
