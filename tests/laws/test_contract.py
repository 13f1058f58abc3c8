"""Every metric inside the rest of torchmetrics and Lightning, and the base class's traps."""

import io
import pickle

import lightning
import pytest
import torch
from registry import CASES, OBJECTS, assert_right, data, expected, fed, headline
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import BootStrapper, ClasswiseWrapper, MetricTracker

from deepml import metrics as m
from deepml import reports

every = pytest.mark.parametrize("name", CASES)
TENSORS = [name for name in CASES if "report" not in name]
SCALARS = [name for name in TENSORS if CASES[name].make().compute().ndim == 0]


def halves(name):
    preds, target = data(name)
    return (preds[:5], target[:5]), (preds[5:], target[5:])


def test_the_registry_has_every_metric():
    exported = {name for module in (m, reports) for name in module.__all__ if name[0].isupper()}
    covered = {type(case.make()).__name__ for case in (CASES | OBJECTS).values()}
    others = {"AdditiveMetric", "ConfusionMetric", "Counts", "MetricSet", "Upsampled"}
    assert exported - covered == others


@every
@pytest.mark.filterwarnings("error")
def test_collection_with_a_twin(name):
    first, second = halves(name)
    collection = MetricCollection({"a": CASES[name].make(), "b": CASES[name].make()})
    for _ in range(2):
        collection.reset()
        collection.update(preds=first[0], target=first[1])
        collection(preds=second[0], target=second[1])
        # A user's parameters are not in a state's name, so such twins do not share one.
        assert len(collection.compute_groups) == 1 + isinstance(collection["a"], m.AdditiveMetric)
        assert collection.compute()
        for member in collection.values(copy_state=False):
            assert_right(name, member.compute(), *data(name))


def test_collection_shares_counts_only_where_they_are_the_same():
    members = {
        "iou": m.IoU(3),
        "dice": m.DiceCoefficient(3, average=None),
        "void": m.IoU(3, ignore_index=2),
        "iou by image": m.IoU(3, per_image=True),
        "dice by image": m.DiceCoefficient(3, per_image=True),
        "absent": m.IoU(3, per_image=True, absent=1),
        "f2": m.FBetaScore(3, beta=2, per_image=True),
        "f3": m.FBetaScore(3, beta=3, per_image=True),
        "top 1": m.TopKAccuracy(1),
        "top 2": m.TopKAccuracy(2),
    }
    collection = fed(MetricCollection(members), (torch.eye(3)[:2], torch.arange(2)))
    assert [group for group in collection.compute_groups.values() if group[1:]] == [["dice", "iou"]]


@pytest.mark.parametrize("name", ["iou_per_class", "mae"])
def test_classwise_wrapper(name):
    wrapper = fed(ClasswiseWrapper(CASES[name].make()), *halves(name))
    assert_right(name, torch.stack(list(wrapper.compute().values())), *data(name))


@pytest.mark.parametrize("name", SCALARS)
def test_tracker(name):
    metric = CASES[name].make()
    tracker, pick = MetricTracker(metric, maximize=None), max if metric.higher_is_better else min
    for batch in halves(name):
        tracker.increment()
        tracker.update(*batch)
    best = pick(expected(name, *batch) for batch in halves(name))
    assert tracker.best_metric() == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("name", [name for name in TENSORS if name != "confusion_matrix"])
def test_bootstrapper(name):
    preds, target = data(name, 40)
    wrapper = BootStrapper(CASES[name].make(), 2, raw=True, sampling_strategy="multinomial")
    torch.manual_seed(1)
    wrapper.update(preds, target)
    torch.manual_seed(1)
    rows = torch.multinomial(torch.ones(40), 40, replacement=True)
    assert_right(name, wrapper.compute()["raw"][0], preds[rows], target[rows])


@pytest.mark.parametrize("name", TENSORS)
def test_arithmetic(name):
    first, second = halves(name)
    combined = (3 * CASES[name].make() + CASES[name].make()) / 4
    assert_right(name, combined(*first), *first)
    assert_right(name, fed(combined, second).compute(), *data(name))


@every
@pytest.mark.parametrize("copy", [lambda x: x.clone(), lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(name, copy):
    first, second = halves(name)
    original = fed(CASES[name].make(), first)
    assert_right(name, fed(copy(original), second).compute(), *data(name))
    assert_right(name, original.compute(), *first)


@every
@pytest.mark.parametrize("cache", [False, True])
def test_state_dict(name, cache):
    (first, second), file = halves(name), io.BytesIO()
    saved = fed(CASES[name].make(), first)
    assert not saved.state_dict()
    saved.persistent(True)
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for _ in range(2):  # Going on must not alter the loaded checkpoint.
        metric = fed(CASES[name].make(compute_with_cache=cache), second)
        metric.compute()
        metric.load_state_dict(state)
        assert_right(name, metric.compute(), *first)
        assert_right(name, fed(metric, second).compute(), *data(name))
        metric.reset()


@pytest.mark.parametrize("other", [m.IoU(threshold=0.7), m.IoU(ignore_index=255), m.IoU(3)])
def test_other_options_neither_merge_nor_load(other):
    other.persistent(True)
    with pytest.raises(ValueError, match="different options"):
        m.IoU().merge_state(other)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        m.IoU().load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("saved", "metric"),
    [
        (m.MeanSquaredError(), m.MeanSquaredError(ignore_index=7)),
        (m.AUROC(), m.AUROC(ignore_index=7)),
        (m.IoU(), m.IoU(per_image=True)),
    ],
)
def test_a_state_loads_whole_or_not_at_all(saved, metric):
    fed(saved, ([0.1, 0.9], [1, 0])).persistent(True)
    before = metric([0.1, 0.9], [0, 1])
    with pytest.raises(RuntimeError, match="different options"):
        metric.load_state_dict(saved.state_dict(), strict=False)
    assert metric.compute() == before


def test_a_state_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        m.IoU().merge_state({"counts_binary": torch.ones(1).long()})


@every
def test_a_kept_state_survives_a_reset(name):
    first, second = halves(name)
    metric = fed(CASES[name].make(), first)
    kept = metric.metric_state
    metric.reset()
    fed(metric, second).merge_state(kept)
    assert_right(name, metric.compute(), *data(name))


def test_collection_keeps_users_subclasses_apart():
    class Tversky(m.ConfusionMetric):
        def __init__(self, alpha):
            super().__init__(per_image=True)
            self.alpha = alpha

        def score(self, counts):
            return counts.tp / (counts.tp + self.alpha * counts.fp + (1 - self.alpha) * counts.fn)

    class Cropped(m.IoU):
        def update(self, preds, target):
            super().update([preds[0][:3]], [target[0][:3]])

    members = {"low": Tversky(0.25), "high": Tversky(0.75), "iou": m.IoU(), "crop": Cropped()}
    batches = ([[0, 0, 0]], [[0, 1, 0]]), ([[1, 1, 1, 1]], [[1, 0, 0, 0]])
    values = fed(MetricCollection(members).clone(), *batches).compute()
    assert values == pytest.approx({"low": 2 / 7, "high": 2 / 13, "iou": 1 / 5, "crop": 1 / 4})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["accuracy", "iou", "auroc", "mse"])
def test_a_model_that_holds_a_metric_can_be_scripted(name):
    model, inputs = torch.nn.Linear(2, 2), torch.ones(2)
    model.metric = CASES[name].make()
    assert torch.jit.script(model)(inputs).equal(model(inputs))
    assert torch.jit.trace(model, inputs)(inputs).equal(model(inputs))


def test_a_missing_matrix_says_why():
    assert not hasattr(m.Accuracy(), "confusion_matrix")
    with pytest.raises(ValueError, match="at most 256"):
        m.IoU(257).confusion_matrix.sum()


@every
def test_state_born_under_inference_mode(name):
    (first, second), metric = halves(name), CASES[name].make()
    with torch.inference_mode():
        metric.reset()
        metric(*first)
    assert_right(name, fed(metric, second).compute(), *data(name))


@every
def test_casts_leave_the_state(name):
    first, second = halves(name)
    metric = fed(CASES[name].make(compute_on_cpu=True), first)
    torch.nn.Sequential(metric).to(torch.bfloat16).half().type(torch.float16)
    metric.set_dtype(torch.float16).reset()
    assert_right(name, fed(metric, first, second).to(torch.float16).compute(), *data(name))


@every
def test_made_on_the_meta_device(name):
    with torch.device("meta"):
        metric = CASES[name].make()
    assert_right(name, fed(metric, *halves(name)).compute(), *data(name))


@every
def test_a_custom_gather_and_the_synced_state(name):
    batch = data(name)
    twice = [torch.cat([part, part]) for part in batch]
    metric = CASES[name].make(
        dist_sync_fn=lambda part, group: [part, part],
        distributed_available_fn=lambda: True,
        dist_sync_on_step=True,
    )
    assert_right(name, metric(*batch), *twice)
    assert_right(name, metric.compute(), *twice)
    metric.sync(metric.dist_sync_fn)
    assert_right(name, metric.compute(), *twice)
    with pytest.raises(TorchMetricsUserError, match="synced"):
        metric(*batch)
    metric.unsync()
    assert_right(name, metric.compute(), *twice)


@every
def test_a_subclass_with_its_own_update_and_compute(name):
    class FromDicts(type(CASES[name].make())):
        def update(self, outputs, target):
            super().update(outputs["out"], target)

        def compute(self):
            return headline(super().compute()) * 2

    make, (first, second) = CASES[name].make, halves(name)
    metric = FromDicts(*getattr(make, "args", ()), **getattr(make, "keywords", {}))
    metric({"out": first[0]}, first[1])
    with pytest.raises(ValueError, match="shape"):
        metric({"out": second[0]}, first[1])
    assert_right(name, metric({"out": second[0]}, second[1]) / 2, *second)
    assert_right(name, metric.compute() / 2, *data(name))
    assert metric.update_count == 2


def test_a_subclass_reads_scores_as_the_stream_has_shown_them():
    class OneArgument(m.BinaryAccuracy):
        def update(self, pair):
            super().update(*pair)

    metric = OneArgument()
    assert [metric(pair=pair) for pair in (([0.2], [1]), ([-3.0], [0]), ([0.2], [1]))] == [0, 1, 1]


@every
def test_plot(name):
    figure, axes = fed(CASES[name].make(), data(name)).plot()
    assert axes.lines or axes.images
    figure.canvas.draw()


def test_inside_a_compiled_function():
    metric, members = m.IoU(4, ignore_index=255), m.MetricSet({"iou": m.IoU(4, ignore_index=255)})

    @torch.compile(backend="eager")
    def step(preds, target):
        metric.update(preds * 2, target)
        members.update(preds * 2, target)
        return metric(preds * 2, target)

    for batch in halves("iou"):
        assert_right("iou", step(*batch), *batch)
    assert_right("iou", metric.compute(), *data("iou"))
    assert_right("iou", members.compute()["iou"], *data("iou"))


@pytest.mark.filterwarnings("ignore")
def test_lightning_logs_each_step_and_the_exact_epoch():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = torch.nn.ModuleDict({name: CASES[name].make() for name in SCALARS})

        def validation_step(self, batch):
            for name, metric in self.scores.items():
                metric(*(part[batch[0]] for part in data(name)))
                self.log(name, metric, on_step=True, on_epoch=True, batch_size=len(batch[0]))

    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False
    )
    trainer.validate(Module(), DataLoader(TensorDataset(torch.arange(12)), 7), verbose=False)
    for name in SCALARS:
        assert_right(name, trainer.callback_metrics[f"{name}_epoch"], *data(name))
        assert_right(name, trainer.logged_metrics[f"{name}_step"], *(x[7:] for x in data(name)))
