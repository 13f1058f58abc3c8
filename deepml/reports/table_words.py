"""A table's note, and its paragraph for a paper."""

import math

from deepml._per_sample.wording import POOLED
from deepml._stats.differences import Procedure, significant
from deepml.reports import methods, words
from deepml.reports.rendering.formats import visible
from deepml.reports.rendering.numbers import title
from deepml.reports.standings import Standings

_TESTS = {
    Procedure.MCNEMAR: "McNemar's exact test",
    Procedure.ALL_SWAPS: "paired permutation test",
    Procedure.RANDOM_SWAPS: "paired permutation test",
    Procedure.SEEDS: "paired t-test over {unit}s and seeds",
    Procedure.UNPAIRED: "unpaired test from both intervals",
}
_SPREADS = {"sd": "mean ± SD over the cases", "median": "median [quartiles] over the cases"}


def note(found: Standings, cell: str) -> str:
    field, rows, column = found.field, found.field.rows, found.field.columns[0]
    unit = "group" if any(runs.names.groups for runs in rows.values()) else field.first.sample
    scope = f"{visible(column.key)} by class" if column.name else "Scores" + _of_class(found)
    facts = [f"{scope} with {found.asked.level * 100:g}% intervals."]
    if cell != "interval":
        facts = [f"{scope}: {_SPREADS[cell]}."]
    if any(found.best.values()):
        tied = (
            ", and † each row that a test cannot tell from it" if any(found.tied.values()) else ""
        )
        facts[0] += f" The best {'mean ' if cell == 'median' else ''}is marked{tied}."
    facts += _pooled_over_images(found)
    if cell == "interval":
        pooled = any(runs.names.pooled for runs in rows.values())
        facts += words.intervals(_by_key(found), unit, pooled)
    seeds = words.grouped((len(runs.snapshots), name) for name, runs in rows.items())
    single = seeds.pop(1, None)
    for count, names in seeds.items():
        facts.append(
            f"Means of {count} seeds, which intervals and tests cover: {words.listed(names)}."
        )
    if seeds and single:
        facts.append(
            f"The seed of {words.listed(single)} is not covered, except in tests against several."
        )
    tests = {each.test for each in found.tests.values()}
    if used := dict.fromkeys(text for test, text in _TESTS.items() if test in tests):
        facts.append(f"Tests, two-sided and Holm-corrected: {'; '.join(used).format(unit=unit)}.")
    if field.rivals:
        facts.append(f"p is against {visible(str(field.baseline))}, corrected for {_tests(found)}.")
    if unpaired := [name for name in field.rivals if not field.pair(str(field.baseline), name)]:
        facts.append(
            f"The comparison is unpaired for {words.listed(unpaired)}, whose {field.first.sample}s "
            "are taken to be independent of the baseline's."
        )
    return words.note(_cautions(found), facts)


def _pooled_over_images(found: Standings) -> list[str]:
    """A reader would take a column of Dice for the mean over the cases."""
    if found.field.first.sample != "image":
        return []
    wordings = found.field.first.described(_by_key(found)).wordings
    keys = [title(key) for key, each in wordings.items() if POOLED in each.meaning]
    return [f"For {words.listed(keys)}, the counts of all images are pooled."] if keys else []


def _cautions(found: Standings) -> list[str]:
    """First those of each model's report. One that does not hold for all names its models."""
    rows, columns = found.field.rows, found.field.columns
    models = words.grouped(
        (caution, name)
        for name, runs in rows.items()
        for caution in runs.labelling().cautions(
            runs.snapshots[0], [found.estimates[name, column] for column in columns]
        )
    )
    cautions = [
        caution if len(names) == len(rows) else f"{caution} ({words.listed(names)})"
        for caution, names in models.items()
    ]
    undecided = [
        f"{name} in {column.name or column.key}"
        for (name, column), test in found.against_baseline.items()
        if significant(found.p_values[name, column], found.asked.level)
        and test.low <= 0 <= test.high
    ]
    if undecided:
        cautions.append(
            f"Despite a small p, the difference's interval holds 0 for {words.listed(undecided)}, "
            "so that is undecided."
        )
    return cautions + _overlaps(found)


def paragraph(found: Standings, cell: str) -> str:
    field, asked, estimates = found.field, found.asked, _by_key(found)
    models = {name: runs.described(estimates) for name, runs in field.rows.items()}
    said = methods.scores(models, with_means=field.columns[0].label is None)
    if field.columns[0].label is not None:
        each = " for each class" if field.columns[0].name else _of_class(found)
        said.append(f"Scores are given{each}.")
    if cell == "interval":
        said += methods.intervals(models, estimates, asked)
    else:
        said.append(f"The table shows the {_SPREADS[cell]}, and any test is of the means.")
    said += methods.seeds(models, tested=bool(found.tests))
    said += methods.tests(models, list(found.tests.values()), asked) + _overlaps(found)
    if field.rivals:
        said.append(
            f"Each model was tested against {visible(str(field.baseline))}, and those p-values "
            f"were corrected together for {_tests(found)} (Holm 1979)."
        )
        said += methods.differences(models, list(found.against_baseline.values()), asked)
    if found.tests and any(found.best.values()):
        said.append(
            "In each column, every model was tested against the best one, with the correction of "
            f"Holm (1979) within that column, and is marked as tied if p is {1 - asked.level:.3g} "
            "or more."
        )
    return methods.paragraph(said)


def _by_key(found: Standings) -> words.Estimates:
    return words.grouped((column.key, each) for (_, column), each in found.estimates.items())


def _of_class(found: Standings) -> str:
    if (label := found.field.columns[0].label) is None:
        return ""
    return f" for class {visible(found.field.first.labelling().classes[label])}"


def _tests(found: Standings) -> str:
    return words.counted(sum(not math.isnan(p) for p in found.p_values.values()), "test")


def _overlaps(found: Standings) -> list[str]:
    return list(dict.fromkeys(filter(None, (found.field.caution(a, b) for a, b, _ in found.tests))))
