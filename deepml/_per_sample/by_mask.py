"""The base of the metrics that look at the shape of each class's mask, sample by sample."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepml._batch.arguments import one_of
from deepml._batch.options import Settings, digest
from deepml._batch.samples import Spacing, for_axes, image_size, parse_spacing
from deepml._batch.shapes import make_plan
from deepml._batch.tally import FLAGS, OUTSIDE_UNIT
from deepml._engine import faults
from deepml._engine.averaging import Averaging
from deepml._engine.overrides import built_in
from deepml._engine.source import Source
from deepml._extras import require, require_early
from deepml._per_sample import wording
from deepml._per_sample.base import ReportContext, Score, Values
from deepml._per_sample.case_means import CaseMean, summable
from deepml._per_sample.terms import SumMetric, Terms
from deepml._per_sample.wording import Wording

if TYPE_CHECKING:
    from deepml._kernels.masks.packing import Sample


class MaskMetric(SumMetric):
    """Each sample gives a few terms for each class. Their sums are the state."""

    plot_lower_bound: float | None = 0.0
    plot_legend_name: str | None = "Class"

    # Each term, with its value for a sample that has no voxels.
    _blank_terms: ClassVar[dict[str, float]]
    _adds_up, _of_masks, _works_on_host = False, True, True
    _sample_info = "spacing", "sample_weight"
    _of_outlines = True  # False if only the number of voxels matters, and not their shape.

    def __init__(
        self, settings: Settings, averaging: Averaging, spacing: Spacing, **kwargs: Any
    ) -> None:
        require_early("numba", self._needs_the_extra())
        super().__init__(**kwargs)
        self._settings, self._from_logits = settings, settings.from_logits
        self._averaging, self._spacing = averaging, parse_spacing(spacing)
        self._with_background = settings.task == "multiclass" and not averaging.skips_background
        self.num_classes = settings.classes or 1

    def _declare_terms(self, formula: str, *options: Any) -> None:
        """Declare the state, under a name that tells apart all options which it depends on."""
        spelled, more = self._settings.spelled(), (self._with_background, self._averaging.absent)
        self._terms_name = f"{formula}_{spelled}_{digest(*options, self._spacing, *more)}"
        self._terms_shape = 2, len(self._blank_terms), self.num_classes
        self._declare(f"flags_{spelled}", FLAGS)
        self._declare(self._terms_name, *self._terms_shape, dtype=torch.float64)

    @abstractmethod
    def _terms(self, sample: "Sample") -> NDArray[np.float64]:
        """Return one sample's terms, of shape (terms, classes)."""

    @built_in
    def update(
        self, preds: Any, target: Any, *, spacing: Any = None, sample_weight: Any = None
    ) -> None:
        """Add a batch. If it is refused, the state stays as it was.

        Args:
            spacing: (N, axes): each sample's voxel size, in the order of the array's axes.
            sample_weight: A finite weight of 0 or more for each sample. Needs a metric that was
                made with `sample_weights=True`.
        """
        self._feed(preds, target, {"spacing": spacing, "sample_weight": sample_weight})

    def _rows_for(self, context: ReportContext) -> tuple[str, tuple[int, int, int]]:
        context.agreed(self._settings)
        return self._terms_name, self._terms_shape

    def _by_sample(self, source: Source) -> tuple[Tensor, Tensor]:
        """Return the flags, and the terms (N, interpretations, terms, classes) on the CPU."""
        preds, target = source.preds, source.target
        plan = make_plan(self._settings, preds.shape, preds.dtype, target.shape, target.dtype)
        if not preds.numel():
            rows = np.empty((len(preds), *self._terms_shape))
            rows[:] = [[value] for value in self._blank_terms.values()]
            return preds.new_zeros(FLAGS, dtype=torch.int64), torch.from_numpy(rows)
        size = image_size(plan, preds.shape, target.shape, type(self).__name__)
        is_thin = len(size) == 3 and 1 in size[1:] and self._of_outlines
        if is_thin and len(self._spacing) == 1 and source.info.spacing is None:
            self._checker.warn_once(
                f"Masks of the size {size} are read as thin volumes, whose flat sides are surface "
                "too. If they are 2D images, drop the axis of 1, as with mask.squeeze(-1).",
                "thin volume",
            )
        if (given := source.info.spacing) is None:
            spacings = (for_axes(self._spacing, size),) * len(preds)
        else:
            spacings = tuple(for_axes(parse_spacing(row), size) for row in given.tolist())

        how = self._settings, size, spacings, self._with_background
        if (key := (_read, how)) not in source.memo:
            # The metric may have been pickled elsewhere.
            if require("numba", self._needs_the_extra()).config.DISABLE_JIT:
                raise RuntimeError(f"{type(self).__name__} needs numba. Unset NUMBA_DISABLE_JIT.")
            source.memo[key] = _read(source, *how)
        flags, interpreted = source.memo[key]
        self._warn_of_mistakes(interpreted[-1])
        rows = np.array([[self._terms(sample) for sample in samples] for samples in interpreted])
        return flags, torch.from_numpy(rows[[0, -1]]).transpose(0, 1).contiguous()

    def _warn_of_mistakes(self, samples: list["Sample"]) -> None:
        pass

    def _needs_the_extra(self) -> str:
        return f"{type(self).__name__} belongs to the extra `fast`, and"


class MeanOfCases(MaskMetric):
    """A case is one class in one sample. Its score is NaN if it is left out."""

    _blank_terms: ClassVar = {"score": np.nan, "in one mask only": 0}

    def __init__(
        self, settings: Settings, averaging: Averaging, spacing: Spacing, **kwargs: Any
    ) -> None:
        one_of("average", averaging.average, ("macro", None))
        super().__init__(settings, averaging, spacing, **kwargs)

    @abstractmethod
    def _scores(self, sample: "Sample") -> dict[int, float]:
        """Score each class that is in either of the sample's masks."""

    def _terms(self, sample: "Sample") -> NDArray[np.float64]:
        terms = np.zeros((2, self.num_classes))
        terms[0] = self._averaging.absent
        terms[0, sample.unscored] = np.nan
        for label, score in self._scores(sample).items():
            prediction, truth = sample.pairs[label]
            terms[:, label] = score, prediction.empty or truth.empty
        return terms

    def _in_words(self) -> Wording:
        absent = wording.absent_case(self._averaging)
        return wording.by_default(self).plus(absent, meaning=wording.BY_CASE)

    def _summable(self, terms: Tensor) -> Tensor:
        return summable(terms[..., 0, :])

    def _of_sums(self, sums: Tensor, rules: Averaging) -> Values:
        total, cases = sums.unbind(1)
        return Values(rules.mean(total / cases, None), total / cases)

    def _in_report(self, samples: Terms, rules: Averaging) -> Score:
        one_sided = _in_one_mask_only if self._of_outlines else None
        return CaseMean(samples, _first_term, rules, self._score_bounds(), one_sided)


def _first_term(samples: Terms) -> Tensor:
    return samples.terms[:, 0]


def _in_one_mask_only(samples: Terms) -> Tensor:
    return samples.terms[:, 1] > 0


def _read(
    source: Source,
    settings: Settings,
    size: tuple[int, ...],
    spacings: tuple[tuple[float, ...], ...],
    with_background: bool,
) -> tuple[Tensor, list[list["Sample"]]]:
    """Return the flags, and the samples under each interpretation that is still possible."""
    from deepml._kernels.masks.packing import read_samples

    batch = source.batch(settings)
    if batch.plan.binary and batch.plan.scores:
        flags = source.count(settings)[0][:FLAGS]
        undecided = settings.from_logits is None and not flags[OUTSIDE_UNIT]
        return flags, read_samples(batch, size, spacings, (0, 1) if undecided else (1,), False)[1]
    counts, samples = read_samples(batch, size, spacings, (0,), with_background)
    flags = torch.tensor(counts, device=source.preds.device)
    faults.refuse_bad_values(batch, flags)
    return flags, samples
