"""Exact streaming metrics for PyTorch, with error bars and a slim Trainer."""

from deepml.training.trainer import Trainer

__all__ = ["Trainer"]
