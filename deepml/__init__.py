"""Exact streaming metrics for PyTorch, with error bars and a slim Trainer."""

import importlib
from typing import TYPE_CHECKING, Any

from deepml import _old_pickles

__all__ = ["Output", "Trainer", "Upsampled", "convert"]

_SUBMODULES = "distributed", "metrics", "plotting", "reports", "tracking"

# Names are imported on first use, so that `deepml --help` does not wait for torch.
if TYPE_CHECKING:
    from deepml import distributed as distributed
    from deepml import metrics as metrics
    from deepml import reports as reports
    from deepml import tracking as tracking
    from deepml._batch.upsampled import Upsampled
    from deepml._convert.replacing import convert
    from deepml.training.output import Output
    from deepml.training.trainer import Trainer
else:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"deepml.{name}")
        if name == "Upsampled":
            return importlib.import_module("deepml.metrics").Upsampled
        if name == "convert":
            return importlib.import_module("deepml._convert.replacing").convert
        if name in __all__:
            return getattr(importlib.import_module(f"deepml.training.{name.lower()}"), name)
        if name == "training":
            importlib.import_module("deepml.training.trainer")  # And with it, its other modules.
            return globals()[name]
        raise AttributeError(f"module 'deepml' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_SUBMODULES})


_old_pickles.stand_in_for_gone_modules()
