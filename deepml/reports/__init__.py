"""A paper's table, its error bars and the samples behind the number, from one pass."""

from deepml.reports.any_metrics import MetricReport
from deepml.reports.classification import ClassificationReport
from deepml.reports.comparing.comparison import compare
from deepml.reports.comparing.tables import table
from deepml.reports.detection import DetectionReport
from deepml.reports.folders.scoring import score_folders
from deepml.reports.regression import RegressionReport
from deepml.reports.segmentation import SegmentationReport

__all__ = [
    "ClassificationReport",
    "DetectionReport",
    "MetricReport",
    "RegressionReport",
    "SegmentationReport",
    "compare",
    "score_folders",
    "table",
]
