"""How scores, intervals and tests came about: briefly below a table, and at length for a paper.

docs/statistics.md defines each method, and lists the sources.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from deepml._extras import with_version
from deepml._stats.differences import Difference, Procedure
from deepml._stats.intervals import Estimate, Method
from deepml.reports.rendering.formats import counted, listed, visible
from deepml.reports.store.snapshot import SAMPLE_WEIGHT, Estimates, IntervalOptions, Snapshot

Models = Mapping[str, Sequence[Snapshot]]  # Each model's runs, one for each training seed.


class _Text(NamedTuple):
    short: str
    long: str


_ADJUSTED = (
    "(Efron and Tibshirani 1993) and Student's t, adjusted for the score's bounds, bias and skew "
    'as the page "Statistical methods" of the deepml manual defines'
)
_INTERVALS = {
    Method.EXACT: _Text(
        "exact (Clopper-Pearson)", "the binomial method of Clopper and Pearson (1934)"
    ),
    Method.ADJUSTED_WALD: _Text(
        "adjusted Wald (Price-Bonett)",
        "the adjusted Wald method for a mean of proportions (Price and Bonett 2004), with no less "
        "than the unbiased variance",
    ),
    Method.JACKKNIFE: _Text(
        "jackknife with Student's t", "a jackknife over {left_out} " + _ADJUSTED
    ),
    Method.BOOTSTRAP: _Text(
        "bootstrap with Student's t",
        "a bootstrap with {draws} resamples of the {unit}s " + _ADJUSTED,
    ),
    Method.UNSEEN: _Text(
        "a bound on what the sample may have missed",
        "a binomial bound on the share of unlike {unit}s that the sample may have missed, as all "
        "{unit}s scored alike",
    ),
    Method.BCA: _Text(
        "BCa bootstrap", "the BCa bootstrap (Efron 1987), with {draws} resamples of the {unit}s"
    ),
    Method.GAFFKE: _Text(
        "Gaffke's bound", "the bound of Gaffke (2005) on a bounded mean, with {draws} random draws"
    ),
    Method.DELONG: _Text(
        "DeLong's method", "a normal approximation with the variance of DeLong et al. (1988)"
    ),
}
# Why a score has no interval.
_MISSING = {
    Method.NO_VALUE: "the score has no finite value",
    Method.TOO_FEW: "too few {unit}s bear on the score",
    Method.NO_SPREAD: "all {unit}s score alike, since nothing bounds what others might score",
    Method.NO_BCA: "the redrawn scores do not lie on both sides of the score",
    Method.NO_GAFFKE: "the score is no share, and no bounded mean over cases",
    Method.NO_DELONG: "the score is no AUROC of one class on ungrouped, unweighted samples",
    Method.NO_VARIANCE: "DeLong's variance is 0",
}
# The traits that widen an interval, where a score has them.
_WIDENINGS = {
    "trials": "to hold Clopper-Pearson's on the effective sample size of the weights (Kish 1965)",
    "wald": "to hold the adjusted Wald interval of Price and Bonett (2004)",
    "optimism": "downwards, since average precision runs high in classes with few images",
}
_TESTS = {
    Procedure.SAME: _Text("", "no test where two models agreed on every {unit}, which gives p = 1"),
    Procedure.MCNEMAR: _Text("McNemar's exact test", "the exact test of McNemar (1947)"),
    Procedure.DELONG: _Text("DeLong's test", "the paired test of DeLong et al. (1988)"),
    Procedure.ALL_SWAPS: _Text(
        "paired permutation test",
        "a paired permutation test with all swaps of the models within {unit}s, where few differ",
    ),
    Procedure.RANDOM_SWAPS: _Text(
        "paired permutation test",
        "a paired permutation test with {swaps} random swaps of the models within {unit}s (Phipson "
        "and Smyth 2010)",
    ),
    Procedure.SEEDS: _Text(
        "paired t-test over {unit}s and seeds",
        "a paired t-test over {unit}s and seeds, which inverts the interval of the difference, "
        "where a model has several seeds",
    ),
    Procedure.UNPAIRED: _Text(
        "unpaired test from both intervals",
        "inverting an interval made of the two models' own (Zou and Donner 2008), where their "
        "samples differ and are taken to be independent",
    ),
}
# The tests that bring their own interval of the difference.
_DIFFERENCES = {
    Procedure.MCNEMAR: "the paired adjusted Wald method of Bonett and Price (2012)",
    Procedure.DELONG: _INTERVALS[Method.DELONG].long,
    Procedure.UNPAIRED: "the two models' own intervals (Zou and Donner 2008)",
}


def grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Collect the second part of each pair under the first."""
    groups: dict[Any, list[Any]] = {}
    for shared, each in pairs:
        groups.setdefault(shared, []).append(each)
    return groups


def printed(keys: Collection[str], classes: int) -> list[str]:
    """List the keys to print. A binary task's weighted means only repeat its scores."""
    repeats = [f"{key}_weighted" for key in ("f1", "precision", "recall") if key in keys]
    return [key for key in keys if classes != 1 or key not in repeats]


class _Scope(NamedTuple):
    """The keys to which a statement applies, overall or only for single classes."""

    keys: list[str]
    of_classes: list[str]

    @classmethod
    def where(cls, holds: Callable[[Estimate], bool], models: Sequence[Estimates]) -> "_Scope":
        scope = cls([], [])
        for key in models[0]:
            means = [holds(model[key][None]) for model in models if None in model[key]]
            classes = [
                holds(each)
                for model in models
                for label, each in model[key].items()
                # A class without a value, which the mean leaves out, needs no explanation.
                if label is not None and not (means and each.method is Method.NO_VALUE)
            ]
            is_one_class = not means and len(models[0][key]) == 1
            if any(means) or (not means and (any if is_one_class else all)(classes)):
                scope.keys.append(key)
            elif any(classes):
                scope.of_classes.append(key)
        return scope

    def named(self, names: Callable[[list[str]], str] = listed) -> str:
        keys = [names(self.keys)] if self.keys else []
        classes = [f"single classes of {names(self.of_classes)}"] if self.of_classes else []
        return ", and ".join(keys + classes)


def _scopes(models: Sequence[Estimates]) -> dict[Method, _Scope]:
    """Find where each method was used, the commonest first."""
    used = {each.method for model in models for own in model.values() for each in own.values()}
    scopes = {
        method: _Scope.where(functools.partial(_is_made_by, method), models)
        for method in Method
        if method in used
    }
    order = sorted(scopes, key=lambda method: -sum(map(len, scopes[method])))
    return {method: scopes[method] for method in order if any(scopes[method])}


def _missing(scopes: Mapping[Method, _Scope], unit: str) -> list[str]:
    return [
        f"An interval is missing in {scopes[method].named()} where {reason.format(unit=unit)}."
        for method, reason in _MISSING.items()
        if method in scopes
    ]


# The note below a table


def note(cautions: Iterable[str], facts: Iterable[str]) -> str:
    """Join the lines of a note: one fact a line, and the cautions first."""
    return "\n".join([*(f"Caution: {caution}" for caution in cautions), *facts])


def name_of(method: Method, pooled: bool) -> str:
    if method in _MISSING:
        return "none: " + _MISSING[method].format(unit="unit")
    # Nothing is exact on the folds of a cross-validation.
    return "Clopper-Pearson" if pooled and method is Method.EXACT else _INTERVALS[method].short


def intervals_briefly(
    models: Sequence[Estimates], unit: str, pooled: bool, units: int = 0
) -> list[str]:
    """Name the intervals' methods for the note, with the number of `units` if it is given."""
    scopes, parts = _scopes(models), list[str]()
    plain = {Method.UNSEEN: ", where all score alike", Method.EXACT: " for plain shares"}
    for method in filter(_INTERVALS.__contains__, scopes):
        scope = plain.get(method, f" for {scopes[method].named()}") if parts else ""
        parts.append(name_of(method, pooled) + scope)
    over = counted(units, unit) if units else f"{unit}s"
    return [f"Intervals, over {over}: {'; '.join(parts) or 'none'}.", *_missing(scopes, unit)]


def tests_briefly(results: Iterable[Difference], unit: str) -> list[str]:
    tests = {each.test for each in results}
    used = dict.fromkeys(text.short for test, text in _TESTS.items() if test in tests)
    named = "; ".join(filter(None, used)).format(unit=unit)
    return [f"Tests, two-sided and Holm-corrected: {named}."] if named else []


# The paragraph for a paper


def paragraph(sentences: Iterable[str]) -> str:
    """Join the sentences, and say only once how our intervals are adjusted."""
    first, adjusted, rest = " ".join(sentences).partition(_ADJUSTED)
    return first + adjusted + rest.replace(_ADJUSTED, "and Student's t, adjusted likewise")


def scores(models: Models, keys: Sequence[str], with_means: bool) -> list[str]:
    """Describe the data and each key. `with_means` adds the rules of a mean over classes."""
    snapshots = {name: runs[0] for name, runs in models.items()}
    data = grouped((_data(snapshot), name) for name, snapshot in snapshots.items())
    sets = [text if len(data) == 1 else f"{text} ({listed(data[text])})" for text in data]
    said = [f"Scores were computed with {with_version('deepml')} on {'; '.join(sets)}."]
    wordings = {
        (key, name): snapshot.scores.scorings[key].describe()
        for name, snapshot in snapshots.items()
        for key in keys
    }
    first, sample = next((name, snapshot.sample_name) for name, snapshot in snapshots.items())
    for meaning, alike in grouped((wordings[key, first].meaning, key) for key in keys).items():
        said.append(f"{_quoted(alike)} {'is' if len(alike) == 1 else 'are'} {meaning}.")
    uses = grouped(
        (rule, use)
        for use, each in wordings.items()
        for rule in (*each.rules, *(each.of_the_mean if with_means else ()))
    )

    def scope(used: Sequence[tuple[str, str]]) -> str:
        some, names = (list(dict.fromkeys(side)) for side in zip(*used, strict=True))
        return _some(some, keys) + ("" if len(names) == len(models) else f" of {listed(names)}")

    scopes = grouped((scope(used), rule) for rule, used in uses.items())
    said += [f"In {named}, {'; '.join(rules)}." for named, rules in scopes.items()]
    said = [sentence.replace("{sample}", sample) for sentence in said]
    if any(SAMPLE_WEIGHT in snapshot.scores.rows for snapshot in snapshots.values()):
        said.append(f"Each {sample} counts by its given weight.")
    if any(snapshot.names.pooled for snapshot in snapshots.values()):
        said.append(
            "Several sets of predictions were pooled and taken to be independent, which the folds "
            "of a cross-validation are not."
        )
    return said


def intervals(
    models: Models, estimates: Sequence[Estimates], options: IntervalOptions
) -> list[str]:
    """Say how the scores' intervals came about."""
    scopes, fields = _scopes(estimates), _fields(models, options)

    def named(scope: _Scope) -> str:
        return scope.named(lambda keys: _some(keys, estimates[0]))

    used = [method for method in scopes if method in _INTERVALS]
    sources = [
        _INTERVALS[method].long.format(**fields)
        + (f", for {named(scopes[method])}" * (len(used) > 1))
        for method in used
    ]
    said = []
    if sources:
        said.append(
            f"The {options.level * 100:g}% confidence intervals take each {fields['unit']} as one "
            f"independent unit, and come from {'; from '.join(sources)}."
        )
    for trait, how in _WIDENINGS.items():
        if any(scope := _Scope.where(functools.partial(_is_widened, trait), estimates)):
            said.append(f"For {named(scope)}, they are widened {how}.")
    return said + _missing(scopes, fields["unit"])


def seeds(models: Models, tested: bool) -> list[str]:
    """Say how training seeds were averaged, if any model has several."""
    by_count = grouped((len(runs), name) for name, runs in models.items())
    single = by_count.pop(1, None)
    if not by_count:
        return []
    means = "; ".join(f"{count} for {listed(names)}" for count, names in by_count.items())
    said = [
        f"A model's score is the mean over its training seeds ({means}), and the variance between "
        "seeds that the test set's luck does not explain is added, with Student's t."
    ]
    if single:
        lent = ", and is given the other model's variance in a test against several" * tested
        said.append(f"A single seed was run for {listed(single)}{lent}.")
    return said


def tests(models: Models, results: Collection[Difference], options: IntervalOptions) -> list[str]:
    """Say where the p-values come from."""
    swaps = " or ".join(f"{count:,}" for count in sorted({each.swaps for each in results} - {0}))
    used = [text.long for test, text in _TESTS.items() if test in {each.test for each in results}]
    text = "; from ".join(used).format(swaps=swaps, **_fields(models, options))
    return [f"Two-sided p-values come from {text}."] if used else []


def differences(
    models: Models, results: Collection[Difference], options: IntervalOptions
) -> list[str]:
    """Say how the intervals of differences came about."""
    used = [
        _INTERVALS[each.method].long if each.method in _INTERVALS else _DIFFERENCES.get(each.test)
        for each in results
    ]
    if not (text := "; from ".join(dict.fromkeys(filter(None, used)))):
        return []
    text = text.format(**_fields(models, options))
    said = [f"The {options.level * 100:g}% confidence interval of a difference comes from {text}."]
    if any(each.widened for each in results):
        said.append("It is extended to hold 0 where the test finds no difference.")
    return said


def _is_made_by(method: Method, estimate: Estimate) -> bool:
    return estimate.method is method


def _is_widened(trait: str, estimate: Estimate) -> bool:
    is_ours = estimate.method in (Method.JACKKNIFE, Method.UNSEEN)
    return is_ours and getattr(estimate.traits, trait) is not None


def _data(snapshot: Snapshot) -> str:
    names = snapshot.names
    samples = counted(len(names.ids), snapshot.sample_name)
    groups = counted(len(names.distinct_groups), "group")
    return samples if names.groups is None else f"{samples} in {groups}"


def _fields(models: Models, options: IntervalOptions) -> dict[str, str]:
    """Return the values for the placeholders in the long descriptions."""
    unit = " or ".join(dict.fromkeys(runs[0].unit_name for runs in models.values()))
    resamplings = [runs[0].resampling(options) for runs in models.values()]
    draws, left_out = f"{resamplings[0].draws:,}", f"the {unit}s"
    if any(each.units > each.draws for each in resamplings):
        left_out = f"up to {draws} random blocks of {unit}s"
    return {"unit": unit, "draws": draws, "left_out": left_out}


def _some(keys: Sequence[str], among: Collection[str]) -> str:
    """Name some keys, or all but the others if that is much shorter."""
    others = [key for key in among if key not in keys]
    if len(others) + 2 >= len(keys):
        return _quoted(keys)
    return f"all scores but {_quoted(others)}" if others else "all scores"


def _quoted(keys: Iterable[str]) -> str:
    return listed(f'"{visible(key)}"' for key in keys)
