"""Exact streaming metrics for PyTorch, with error bars and a slim Trainer."""

from deepml import _released
from deepml.training.output import Output
from deepml.training.trainer import Trainer

__all__ = ["Output", "Trainer"]

_released.stand_in_for_gone_modules()
