"""Streaming metrics: one data set has one score, however it is batched or sharded."""

from deepml._batch.upsampled import Upsampled
from deepml._engine.averaging import Counts
from deepml._kernels.choice import active_kernel
from deepml.metrics.additive import AdditiveMetric
from deepml.metrics.calibration import CalibrationError
from deepml.metrics.classification import (
    Accuracy,
    BalancedAccuracy,
    BinaryAccuracy,
    CohenKappa,
    ConfusionMatrix,
    F1Score,
    FBetaScore,
    MatthewsCorrCoef,
    NegativePredictiveValue,
    Precision,
    Recall,
    Specificity,
    TopKAccuracy,
)
from deepml.metrics.confusion import ConfusionMetric
from deepml.metrics.detection import DetectionAP
from deepml.metrics.instances import InstanceMatching, PanopticQuality
from deepml.metrics.lesions import LesionF1, LesionWise
from deepml.metrics.likelihood import BrierScore, LogLoss, Perplexity
from deepml.metrics.metric_set import MetricSet
from deepml.metrics.ranking import AUROC, MeanAveragePrecision, SensitivityAtSpecificity
from deepml.metrics.regression import (
    MeanAbsoluteError,
    MeanSquaredError,
    R2Score,
    RootMeanSquaredError,
)
from deepml.metrics.segmentation import BoundaryIoU, DiceCoefficient, IoU, PixelAccuracy
from deepml.metrics.surface import AverageSurfaceDistance, HausdorffDistance, SurfaceDice
from deepml.metrics.volume import VolumeError

__all__ = [
    "AUROC",
    "Accuracy",
    "AdditiveMetric",
    "AverageSurfaceDistance",
    "BalancedAccuracy",
    "BinaryAccuracy",
    "BoundaryIoU",
    "BrierScore",
    "CalibrationError",
    "CohenKappa",
    "ConfusionMatrix",
    "ConfusionMetric",
    "Counts",
    "DetectionAP",
    "DiceCoefficient",
    "F1Score",
    "FBetaScore",
    "HausdorffDistance",
    "InstanceMatching",
    "IoU",
    "LesionF1",
    "LesionWise",
    "LogLoss",
    "MatthewsCorrCoef",
    "MeanAbsoluteError",
    "MeanAveragePrecision",
    "MeanSquaredError",
    "MetricSet",
    "NegativePredictiveValue",
    "PanopticQuality",
    "Perplexity",
    "PixelAccuracy",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "SensitivityAtSpecificity",
    "Specificity",
    "SurfaceDice",
    "TopKAccuracy",
    "Upsampled",
    "VolumeError",
    "active_kernel",
]
