"""A converted metric against the stock one, over the stock options."""

import inspect
import itertools
import math
import pickle
import random

import pytest
import torch
from torchmetrics import classification

from deepml import convert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchmetrics")

FAMILIES = (
    *("Accuracy", "Precision", "Recall", "F1Score", "FBetaScore", "Specificity", "JaccardIndex"),
    *("CohenKappa", "MatthewsCorrCoef", "ConfusionMatrix", "AUROC", "AveragePrecision"),
)
NAMES = [
    task + family
    for task in ("Binary", "Multiclass", "Multilabel")
    for family in FAMILIES
    if task + family != "MultilabelCohenKappa"
]
CHOICES = {
    "num_classes": [2, 5],
    "num_labels": [2, 4],
    "average": ["micro", "macro", "weighted", "none", None],
    "top_k": [1, 2],
    "threshold": [0.5, 0.3],
    "ignore_index": [None, -100, 255, 0, 1],
    "zero_division": [0, 1],
    "beta": [0.5, 2.0],
    "weights": [None, "none", "linear", "quadratic"],
    "normalize": [None, "none", "true", "pred", "all"],
}
DRAWS = 12


def grid(name):
    kind = getattr(classification, name)
    names = [option for option in inspect.signature(kind.__init__).parameters if option in CHOICES]
    if name.endswith(("Precision", "Recall")) and "Average" not in name:
        names.append("zero_division")
    for values in itertools.product(*(CHOICES[option] for option in names)):
        options = dict(zip(names, values, strict=True))
        ranks_classes = name in ("MulticlassAUROC", "MulticlassAveragePrecision")
        if not (ranks_classes and options["average"] == "micro"):
            yield options


def draw(name, options, chance):
    """Few samples of few classes, so that some are absent, and some only predicted."""
    ranks, multiclass = name.endswith(("AUROC", "AveragePrecision")), "num_classes" in options
    classes = options.get("num_classes", 2)
    rest = chance.choice([(), (), (2,), (5, 3), (classes, 2, 2)])
    shape = chance.choice([1, 3, 12]), *([options["num_labels"]] if "num_labels" in options else [])
    shape += rest
    seen = torch.tensor(chance.sample(range(classes), chance.choice([1, 2, classes])))
    target = seen[torch.randint(len(seen), shape)]
    if options["ignore_index"] is not None:
        target[torch.rand(shape) < chance.choice([0.2, 0.2, 1])] = options["ignore_index"]
        if ranks:  # The stock ones raise if a batch, or a label of it, is all void.
            kept = target[(slice(None),) * (len(shape) - len(rest)) + (0,) * len(rest)]
            kept[kept == options["ignore_index"]] = int(options["ignore_index"] == 0)
    kinds = ["logits", "probabilities"]
    if not ranks and options.get("top_k", 1) == 1:
        kinds += ["labels", "right", "floats"]
    kind = chance.choice(kinds)
    if kind == "right":
        return target.clamp(0, classes - 1), target
    if kind in ("labels", "floats"):
        labels = torch.randint(chance.randint(1, classes), shape)
        return labels.float() if kind == "floats" else labels, target
    if multiclass:
        logits = torch.randn(shape[0], classes, *rest)
        logits[:, chance.randrange(classes)] = -3 - torch.rand(shape[0], *rest)
        return logits if kind == "logits" else logits.softmax(1), target
    if kind == "probabilities":
        return torch.randint(9, shape) / 8, target  # With ties, and on the threshold.
    logits = torch.randn(shape)  # Without ties, which torch's sigmoid may round apart.
    return logits.where((logits < 0) | (logits > 1), logits + 1.25), target  # Beyond all doubt.


def assert_same(value, wanted, name, options):
    if "Matthews" in name:  # The stock one turns to int64 for 0 and ±1.
        wanted = wanted.float()
    torch.testing.assert_close(
        value, wanted, rtol=1e-5, atol=2e-6, equal_nan=True, msg=lambda text: f"{options} {text}"
    )


@pytest.mark.parametrize("name", NAMES)
def test_any_batches_give_the_stock_value_of_the_whole(name):
    kind, chance = getattr(classification, name), random.Random(name)
    for options in chance.choices(list(grid(name)), k=DRAWS):
        preds, target = draw(name, options, chance)
        stock, ours = kind(**options), convert(kind(**options), strict=True)
        assert type(ours).__module__.startswith("deepml.")
        size = chance.choice([2, 5, 12])
        for batch in zip(preds.split(size), target.split(size), strict=True):
            assert_same(ours(*batch), stock(*batch), name, options)
        for state in {"tp", "fp", "tn", "fn", "confmat"}:
            assert hasattr(ours, state) == hasattr(stock, state)
            if hasattr(stock, state):
                torch.testing.assert_close(
                    getattr(ours, state), getattr(stock, state), msg=f"{options}"
                )
        assert_same(ours.compute(), stock(preds, target), name, options)


@pytest.mark.parametrize("name", NAMES)
def test_it_pickles_and_runs_as_on_an_accelerator(name, as_on_an_accelerator):
    kind, chance = getattr(classification, name), random.Random(name)
    options = chance.choice(list(grid(name)))
    batch, ours = draw(name, options, chance), convert(kind(**options))
    ours.update(*batch)
    again = pickle.loads(pickle.dumps(ours))
    assert type(again) is type(ours)
    assert type(again).__name__ == name
    assert_same(again.compute(), kind(**options)(*batch), name, options)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_more_classes_than_a_matrix_is_kept_for(average):
    batch = torch.randn(99, 300), torch.randint(300, (99,))
    for kind in (classification.MulticlassJaccardIndex, classification.MulticlassSpecificity):
        options = {"average": average, "ignore_index": 0}
        torch.testing.assert_close(
            convert(kind(300, **options))(*batch), kind(300, **options)(*batch)
        )


def test_a_jaccard_whose_zero_division_is_nan():
    jaccard = convert(classification.MulticlassJaccardIndex(3, None, zero_division=math.nan))
    assert jaccard([0, 1], [0, 0]).tolist() == pytest.approx([0.5, 0, math.nan], nan_ok=True)


def test_top_k_needs_scores():
    with pytest.raises(ValueError, match=r"top_k needs scores \(N, 3, ...\)"):
        convert(classification.MulticlassAccuracy(3, top_k=2)).update([0, 1], [0, 1])


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_nan_score_shows_unless_its_target_is_void(top_k):
    metric = convert(classification.MulticlassRecall(3, top_k=top_k, ignore_index=-1))
    scores = torch.tensor([[1.0, 0, 0], [1, math.nan, 0]])
    assert metric(scores, [0, -1]) == 1
    assert metric(scores, [0, 0]).isnan()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", ["BinaryAccuracy", "BinaryAUROC"])
def test_a_model_that_holds_one_can_be_scripted(name):
    model = torch.nn.Identity()
    model.metric = getattr(classification, name)()
    assert torch.jit.script(convert(model))(torch.ones(1)) == 1
