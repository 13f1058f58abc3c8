"""Writes the note below a table, and the table's methods for a paper."""

import math

from deepml._per_sample.wording import POOLED
from deepml._stats.differences import significant
from deepml.reports.comparing.results import TableResults
from deepml.reports.rendering import methods
from deepml.reports.rendering.cautions import cautions
from deepml.reports.rendering.formats import counted, listed, title, visible
from deepml.reports.rendering.methods import grouped

_CELLS = {"sd": "mean ± SD over the cases", "median": "median [quartiles] over the cases"}


def note(results: TableResults, cell: str) -> str:
    """Write the lines that are printed below a table."""
    grid, rows, column = results.grid, results.grid.rows, results.grid.columns[0]
    unit = "group" if any(runs.names.groups for runs in rows.values()) else grid.sample_name
    scope = f"{visible(column.key)} by class" if column.name else "Scores" + _of_class(results)
    facts = [f"{scope} with {results.options.level * 100:g}% intervals."]
    if cell != "interval":
        facts = [f"{scope}: {_CELLS[cell]}."]
    if any(results.best.values()):
        tied = ", and † each row that a test cannot tell from it" if results.tied else ""
        facts[0] += f" The best {'mean ' if cell == 'median' else ''}is marked{tied}."
    facts += _pooled_over_images(results)
    if cell == "interval":
        pooled = any(runs.names.pooled for runs in rows.values())
        facts += methods.intervals_briefly(list(results.by_model().values()), unit, pooled)
    seeds = grouped((len(runs.snapshots), name) for name, runs in rows.items())
    single = seeds.pop(1, None)
    for count, names in seeds.items():
        facts.append(f"Means of {count} seeds, which intervals and tests cover: {listed(names)}.")
    if seeds and single:
        facts.append(
            f"The seed of {listed(single)} is not covered, except in tests against several."
        )
    facts += methods.tests_briefly(results.tests.values(), unit)
    if grid.rivals:
        facts.append(
            f"p is against {visible(str(grid.baseline))}, corrected for {_tests(results)}."
        )
    if unpaired := [name for name in grid.rivals if not grid.pair(str(grid.baseline), name)]:
        facts.append(
            f"The comparison is unpaired for {listed(unpaired)}, whose {grid.sample_name}s are "
            "taken to be independent of the baseline's."
        )
    return methods.note(_cautions(results), facts)


def paragraph(results: TableResults, cell: str) -> str:
    """Write the methods of a table, for a paper."""
    grid, options, column = results.grid, results.options, results.grid.columns[0]
    models = {name: runs.snapshots for name, runs in grid.rows.items()}
    said = methods.scores(models, _keys(results), with_means=column.label is None)
    if column.label is not None:
        said.append(f"Scores are given{' for each class' if column.name else _of_class(results)}.")
    if cell == "interval":
        said += methods.intervals(models, list(results.by_model().values()), options)
    else:
        said.append(f"The table shows the {_CELLS[cell]}, and any test is of the means.")
    said += methods.seeds(models, tested=bool(results.tests))
    said += methods.tests(models, results.tests.values(), options) + _overlaps(results)
    correction = "with the correction of Holm (1979) within that column"
    if grid.rivals:
        said.append(
            f"Each model was tested against {visible(str(grid.baseline))}, and those p-values "
            f"were corrected together for {_tests(results)} (Holm 1979)."
        )
        said += methods.differences(models, results.against_baseline.values(), options)
        correction = "by that same test where either is the baseline"
        if len(results.tests) > len(results.against_baseline):
            correction += ", and else corrected together with all other tests"
    if results.tests and any(results.best.values()):
        said.append(
            f"In each column, every model was tested against the best one, {correction}, and is "
            f"marked as tied if p is {1 - options.level:.3g} or more."
        )
    return methods.paragraph(said)


def _pooled_over_images(results: TableResults) -> list[str]:
    """Name the pooled scores, since a reader would take a column of Dice for a mean over cases."""
    if results.grid.sample_name != "image":
        return []
    scorings = results.grid.first.snapshot.scores.scorings
    keys = [title(key) for key in _keys(results) if POOLED in scorings[key].describe().meaning]
    return [f"For {listed(keys)}, the counts of all images are pooled."] if keys else []


def _cautions(results: TableResults) -> list[str]:
    """List the cautions on the models, naming those concerned, and then those on the tests."""
    rows, level = results.grid.rows, results.options.level
    models = grouped(
        (caution, name)
        for name, estimates in results.by_model().items()
        for caution in cautions(
            rows[name].snapshot, estimates, rows[name].class_sizes(), in_table=True
        )
    )
    said = [
        caution if len(names) == len(rows) else f"{caution} ({listed(names)})"
        for caution, names in models.items()
    ]
    undecided = [
        f"{name} in {column.name or column.key}"
        for (name, column), test in results.against_baseline.items()
        if significant(results.p_values[name, column], level) and test.low <= 0 <= test.high
    ]
    if undecided:
        said.append(
            f"Despite a small p, the difference's interval holds 0 for {listed(undecided)}, so "
            "that is undecided."
        )
    return said + _overlaps(results)


def _keys(results: TableResults) -> list[str]:
    return list(dict.fromkeys(column.key for column in results.grid.columns))


def _of_class(results: TableResults) -> str:
    label = results.grid.columns[0].label
    return (
        "" if label is None else f" for class {visible(results.grid.first.snapshot.classes[label])}"
    )


def _tests(results: TableResults) -> str:
    return counted(sum(not math.isnan(p) for p in results.p_values.values()), "test")


def _overlaps(results: TableResults) -> list[str]:
    said = (results.grid.caution(a, b) for a, b, _ in results.tests)
    return list(dict.fromkeys(filter(None, said)))
