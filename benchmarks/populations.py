"""How often intervals hold the truth, when test sets are drawn from real predictions.

`python -m benchmarks.populations FOLDER [WORDS]` runs the parts whose names hold any of the words.
The folder has `touchstone/`, with a CSV of Dice by scan and organ for each model, and the
`cifar10_` and `imdb_` `probs.npy` and `labels.npy` of cleanlab/label-errors.
"""

import argparse
import functools
import zlib
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import print_table
from deepml import metrics
from deepml._engine.averaging import Averaging
from deepml._engine.names import Names
from deepml._per_sample.base import Scoring
from deepml._per_sample.case_means import CaseMean
from deepml._per_sample.terms import TermRows
from deepml.reports import ClassificationReport, table
from deepml.reports.rendering.cautions import cautions
from deepml.reports.store.snapshot import IntervalOptions, ScoresByKey, Snapshot, estimate_key

SIZES = 10, 30, 100, 300


def generator(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def shares(ends, warned, truth):
    """Of the draws: those that hold the truth, that print a caution, and that do neither.

    A draw without an interval claims nothing, and counts as one with a caution.
    """
    (low, high), missing = np.transpose(ends), np.isnan(ends).any(1)
    held, warned = (low <= truth) & (truth <= high), missing | warned
    covered = held[~missing].mean() if not missing.all() else np.nan
    return covered, warned.mean(), (~held & ~warned).mean()


# Means over cases


def case_means(cases, method):
    """Each column of (N, draws) is scored as a class of one report, which takes a single pass."""
    rows = TermRows("cases", (1, 1, cases.shape[1]), None)
    score = functools.partial(
        CaseMean, read=lambda kept: kept.terms[:, 0], rules=Averaging("macro"), bounds=(0, 1)
    )
    kept = {"cases": torch.from_numpy(cases)[:, None, None]}
    scores = ScoresByKey({"dice": Scoring(rows, score)}, kept, False)
    snapshot = Snapshot(scores, Names(list(range(len(cases))), None, None), False)
    found = estimate_key([snapshot], "dice", range(cases.shape[1]), IntervalOptions(method=method))
    warned = [bool(cautions(snapshot, {"dice": {at: each}}, [])) for at, each in found.items()]
    return np.array([each.interval(0.95) for each in found.values()]), np.array(warned)


def touchstone(folder, draws, method, sizes):
    columns = {}
    for path in sorted(set(folder.glob("touchstone/*.csv")) - {folder / "touchstone/meta.csv"}):
        scans = np.genfromtxt(path, delimiter=",", names=True)
        for organ in scans.dtype.names[1:]:
            if len(dice := scans[organ][~np.isnan(scans[organ])]):
                columns[f"{path.stem}, {organ}"] = dice
    for size in sizes:
        found = [
            shares(
                *case_means(generator(name, size).choice(dice, (size, draws)), method), dice.mean()
            )
            for name, dice in columns.items()
        ]
        covered, warned, silent = np.transpose(found)
        figures = [f"{each:.1%}" for each in (np.median(covered), covered.min())]
        figures += [
            f"{each:.1%}" if method == "auto" else "" for each in (warned.mean(), silent.max())
        ]
        worst, below = list(columns)[covered.argmin()], f"{(covered < 0.92).sum()} of {len(found)}"
        yield [method, str(size), *figures, below, worst]


# Classifiers


def classifier(name, population, keys, draws):
    """`population` has the scores, the labels, and the share of each class in a test set."""
    scores, labels, priors = population
    classes, chances = 1 if scores.ndim == 1 else scores.shape[1], priors / np.bincount(labels)
    chances = chances[labels] / chances[labels].sum()
    members = {
        "balanced_accuracy": metrics.BalancedAccuracy(classes),
        "auroc": metrics.AUROC(classes),
        "ap": metrics.MeanAveragePrecision(classes),
        "log_loss": metrics.LogLoss(classes),
        "ece": metrics.CalibrationError(classes),
    }
    members = {key: metric for key, metric in members.items() if key in keys}
    whole = ClassificationReport(classes, metrics=members, sample_weights=True)
    whole.update(scores, labels, sample_weight=chances)
    for size in SIZES:
        rng, found = generator(name, size), {key: [] for key in keys}
        for rows in rng.choice(len(labels), (draws, size), p=chances):
            report = ClassificationReport(classes, metrics=members)
            report.update(scores[rows], labels[rows])
            for key in keys:
                shown = table({"it": report}, key, resamples=300).to_dict()
                (row,) = shown["rows"]
                found[key].append([row["low"], row["high"], "Caution" in shown["convention"]])
        for key, each in found.items():
            each = np.array(each)
            figures = shares(each[:, :2], each[:, 2] > 0, whole.compute()[key].item())
            yield [name, key, str(size), *(f"{figure:.1%}" for figure in figures)]


def cifar(folder):
    """Each class is 0.7 times as common as the one before, from 31% down to 1.2%."""
    labels = np.load(folder / "cifar10_labels.npy").astype(int)
    return np.load(folder / "cifar10_probs.npy"), labels, 0.7 ** np.arange(10)


def imdb(folder):
    labels = np.load(folder / "imdb_labels.npy").astype(int)
    return np.load(folder / "imdb_probs.npy")[:, 1].clip(0, 1), labels, np.array([0.95, 0.05])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the tables of docs/statistics.md.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--draws", type=int, default=1000)
    folder, words, draws = vars(parser.parse_args()).values()
    of_dice = ["Method", "Cases", "Median", "Least", "Cautioned", "Most silent misses"]
    for method, sizes in (("auto", SIZES), ("bca", SIZES), ("conservative", SIZES[:2])):
        if any(word in f"touchstone {method}" for word in words):
            rows = list(touchstone(folder, draws, method, sizes))
            print_table("Touchstone", [*of_dice, "Below 92%", "Worst"], rows)
    for name, read, keys in (
        ("cifar", cifar, ["accuracy", "recall", "precision", "f1", "log_loss", "ece"]),
        ("imdb", imdb, ["balanced_accuracy", "precision", "f1", "auroc", "ap", "log_loss", "ece"]),
    ):
        if any(word in name for word in words):
            rows = sorted(classifier(name, read(folder), keys, draws), key=lambda row: row[1])
            print_table(
                name, ["Data", "Score", "Samples", "Held", "Cautioned", "Silent misses"], rows
            )
