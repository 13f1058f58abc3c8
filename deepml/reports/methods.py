"""The paragraph for a paper. docs/error-bars.md defines each method, and lists the sources."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from deepml._extras import with_version
from deepml._per_sample.wording import Wording
from deepml._stats.differences import Difference, Procedure
from deepml._stats.intervals import Method
from deepml.reports import words
from deepml.reports.rendering.formats import visible
from deepml.reports.snapshot import SAMPLE_WEIGHT, Asked, Snapshot

_ADJUSTED = (
    "(Efron and Tibshirani 1993) and Student's t, adjusted for the score's bounds, bias and skew "
    'as the page "Error bars" of the deepml manual defines'
)
_INTERVALS = {
    Method.EXACT: "the binomial method of Clopper and Pearson (1934)",
    Method.ADJUSTED_WALD: (
        "the adjusted Wald method for a mean of proportions (Price and Bonett 2004), with no less "
        "than the unbiased variance"
    ),
    Method.JACKKNIFE: "a jackknife over {left_out} " + _ADJUSTED,
    Method.BOOTSTRAP: "a bootstrap with {draws} resamples of the {unit}s " + _ADJUSTED,
    Method.UNSEEN: (
        "a binomial bound on the share of unlike {unit}s that the sample may have missed, as all "
        "{unit}s scored alike"
    ),
    Method.BCA: "the BCa bootstrap (Efron 1987), with {draws} resamples of the {unit}s",
    Method.GAFFKE: "the bound of Gaffke (2005) on a bounded mean, with {draws} random draws",
}
# The traits that widen an interval, where a score has them.
_WIDENINGS = {
    "trials": "to hold Clopper-Pearson's on the effective sample size of the weights (Kish 1965)",
    "wald_error": "to hold the adjusted Wald interval of Price and Bonett (2004)",
    "optimism": "downwards, since average precision runs high in classes with few images",
}
_TESTS = {
    Procedure.SAME: "no test where two models agreed on every {unit}, which gives p = 1",
    Procedure.MCNEMAR: "the exact test of McNemar (1947)",
    Procedure.ALL_SWAPS: (
        "a paired permutation test with all swaps of the models within {unit}s, where few differ"
    ),
    Procedure.RANDOM_SWAPS: (
        "a paired permutation test with {swaps} random swaps of the models within {unit}s (Phipson "
        "and Smyth 2010)"
    ),
    Procedure.SEEDS: (
        "a paired t-test over {unit}s and seeds, which inverts the interval of the difference, "
        "where a model has several seeds"
    ),
    Procedure.UNPAIRED: (
        "inverting an interval made of the two models' own (Zou and Donner 2008), where their "
        "samples differ and are taken to be independent"
    ),
}


class Model(NamedTuple):
    snapshot: Snapshot
    sample: str  # What a sample is called.
    wordings: Mapping[str, Wording]
    seeds: int = 1

    @property
    def unit(self) -> str:
        return self.sample if self.snapshot.names.groups is None else "group"


def scores(models: Mapping[str, Model], with_means: bool) -> list[str]:
    """The data, and what each key means. `with_means`: whether a mean over classes is shown."""
    data = words.grouped((_data(model), name) for name, model in models.items())
    sets = [text if len(data) == 1 else f"{text} ({words.listed(data[text])})" for text in data]
    found = [f"Scores were computed with {with_version('deepml')} on {'; '.join(sets)}."]
    first = next(iter(models.values()))
    meanings = words.grouped((each.meaning, key) for key, each in first.wordings.items())
    for meaning, keys in meanings.items():
        found.append(f"{_quoted(keys)} {'is' if len(keys) == 1 else 'are'} {meaning}.")
    uses = words.grouped(
        (rule, (key, name))
        for name, model in models.items()
        for key, each in model.wordings.items()
        for rule in (*each.rules, *(each.of_the_mean if with_means else ()))
    )

    def scope(used: Sequence[tuple[str, str]]) -> str:
        keys, names = (list(dict.fromkeys(side)) for side in zip(*used, strict=True))
        of_models = "" if len(names) == len(models) else f" of {words.listed(names)}"
        return _some(keys, first.wordings) + of_models

    scopes = words.grouped((scope(used), rule) for rule, used in uses.items())
    found += [f"In {named}, {'; '.join(rules)}." for named, rules in scopes.items()]
    found = [sentence.replace("{sample}", first.sample) for sentence in found]
    if any(SAMPLE_WEIGHT in model.snapshot.scores.rows for model in models.values()):
        found.append(f"Each {first.sample} counts by its given weight.")
    if any(model.snapshot.names.pooled for model in models.values()):
        found.append(
            "Several sets of predictions were pooled and taken to be independent, which the folds "
            "of a cross-validation are not."
        )
    return found


def _data(model: Model) -> str:
    names = model.snapshot.names
    samples = words.counted(len(names.ids), model.sample)
    groups = words.counted(len(names.distinct_groups), "group")
    return samples if names.groups is None else f"{samples} in {groups}"


def intervals(models: Mapping[str, Model], estimates: words.Estimates, asked: Asked) -> list[str]:
    keys, fields = words.keys_by_method(estimates), _fields(models, asked)
    used = [
        _INTERVALS[method].format(**fields)
        + (f", for {_some(keys[method], estimates)}" if len(_INTERVALS.keys() & keys) > 1 else "")
        for method in keys
        if method in _INTERVALS
    ]
    found = []
    if used:
        found.append(
            f"The {asked.level * 100:g}% confidence intervals take each {fields['unit']} as one "
            f"independent unit, and come from {'; from '.join(used)}."
        )
    for trait, how in _WIDENINGS.items():
        widened = [
            key
            for key, each in estimates.items()
            if any(
                (np.isfinite(getattr(e.traits, trait)) & _is_ours(e.method())).any() for e in each
            )
        ]
        if widened:
            found.append(f"For {_some(widened, estimates)}, they are widened {how}.")
    return found + words.missing(keys, fields["unit"])


def _is_ours(method: np.ndarray) -> np.ndarray:
    return np.isin(method, (Method.JACKKNIFE, Method.UNSEEN))


def seeds(models: Mapping[str, Model], tested: bool) -> list[str]:
    several = words.grouped(
        (model.seeds, name) for name, model in models.items() if model.seeds > 1
    )
    if not several:
        return []
    means = "; ".join(f"{count} for {words.listed(names)}" for count, names in several.items())
    found = [
        f"A model's score is the mean over its training seeds ({means}), and the variance between "
        "seeds that the test set's luck does not explain is added, with Student's t."
    ]
    if single := [name for name, model in models.items() if model.seeds == 1]:
        lent = (
            ", and is given the other model's variance in a test against several" if tested else ""
        )
        found.append(f"A single seed was run for {words.listed(single)}{lent}.")
    return found


def tests(models: Mapping[str, Model], found: Sequence[Difference], asked: Asked) -> list[str]:
    swaps = " or ".join(f"{count:,}" for count in sorted({each.swaps for each in found} - {0}))
    used = [text for test, text in _TESTS.items() if test in {each.test for each in found}]
    text = "; from ".join(used).format(swaps=swaps, **_fields(models, asked))
    return [f"Two-sided p-values come from {text}."] if used else []


def differences(
    models: Mapping[str, Model], found: Sequence[Difference], asked: Asked
) -> list[str]:
    """How their intervals came about."""
    own = {
        Procedure.MCNEMAR: "the paired adjusted Wald method of Bonett and Price (2012)",
        Procedure.UNPAIRED: "the two models' own intervals (Zou and Donner 2008)",
    }
    used = [own.get(each.test) or _INTERVALS.get(each.method or Method.NO_VALUE) for each in found]
    if not (text := "; from ".join(dict.fromkeys(filter(None, used)))):
        return []
    text = text.format(**_fields(models, asked))
    said = [f"The {asked.level * 100:g}% confidence interval of a difference comes from {text}."]
    if any(each.widened for each in found):
        said.append("It is extended to hold 0 where the test finds no difference.")
    return said


def paragraph(sentences: Iterable[str]) -> str:
    """How our intervals are adjusted is said once."""
    first, found, rest = " ".join(sentences).partition(_ADJUSTED)
    return first + found + rest.replace(_ADJUSTED, "and Student's t, adjusted likewise")


def _fields(models: Mapping[str, Model], asked: Asked) -> dict[str, str]:
    unit = " or ".join(dict.fromkeys(model.unit for model in models.values()))
    resamplings = [model.snapshot.resampling(asked) for model in models.values()]
    draws, left_out = f"{resamplings[0].draws:,}", f"the {unit}s"
    if any(each.units > each.draws for each in resamplings):
        left_out = f"up to {draws} random blocks of {unit}s"
    return {"unit": unit, "draws": draws, "left_out": left_out}


def _some(keys: Sequence[str], among: Collection[str]) -> str:
    others = [key for key in among if key not in keys]
    if len(others) + 2 >= len(keys):
        return _quoted(keys)
    return f"all scores but {_quoted(others)}" if others else "all scores"


def _quoted(keys: Iterable[str]) -> str:
    return words.listed(f'"{visible(key)}"' for key in keys)
