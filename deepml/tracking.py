"""Where the Trainer sends each epoch's scores."""

import os
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch.distributed as dist

from deepml._extras import require

__all__ = ["Logger", "TensorboardLogger"]


@runtime_checkable
class Logger(Protocol):
    """Any object with these two methods. The Trainer calls them on rank 0 only.

    >>> class PrintLogger:
    ...     def log(self, scores, epoch):
    ...         print(epoch, dict(scores))
    ...
    ...     def flush(self):
    ...         pass
    >>> isinstance(PrintLogger(), Logger)
    True
    """

    def log(self, scores: Mapping[str, float], epoch: int) -> None:
        """Record one float for each history key. Epochs count from 1."""

    def flush(self) -> None:
        """Write out what is pending. Called after each epoch, and however `fit` ends."""


class TensorboardLogger:
    """Writes one float a key and epoch. `train_iou` and `val_iou` become `iou/train`, `iou/val`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     logger = TensorboardLogger(log_dir)
    ...     logger.log({"train_loss": 0.5, "val_loss": 0.7}, epoch=1)
    ...     logger.close()
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        self.log_dir = os.fspath(log_dir)
        require("tensorboard", "TensorboardLogger")
        # The file is opened on first use, so that other ranks leave none.
        self._writer: Any = None
        self._last_epochs: dict[str, int] | None = None

    @property
    def writer(self) -> Any:
        """torch's `SummaryWriter`, for images and the like. Beyond rank 0, its calls do nothing.

        >>> import tempfile, torch
        >>> with tempfile.TemporaryDirectory() as log_dir:
        ...     logger = TensorboardLogger(log_dir)
        ...     logger.writer.add_histogram("weights", torch.randn(99), 1)
        ...     logger.close()
        """
        if dist.is_available() and dist.is_initialized() and dist.get_rank() > 0:
            return _Discarding()
        return self._opened()

    def _opened(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = self._writer or SummaryWriter(self.log_dir)
        return self._writer

    def log(self, scores: Mapping[str, float], epoch: int) -> None:
        tagged = {_tag(key): score for key, score in scores.items()}
        if self._last_epochs is None:
            self._last_epochs = self._logged_before() if epoch > 1 else {}
        # A purge hides all tags from that step on, the user's too, so it is only for going back.
        if epoch > 1 and any(self._last_epochs.get(tag, 0) >= epoch for tag in tagged):
            self._purge_from(epoch)
        self._last_epochs.update(dict.fromkeys(tagged, epoch))
        for tag, score in tagged.items():
            self._opened().add_scalar(tag, score, epoch)

    def _logged_before(self) -> dict[str, int]:
        """Return the last step of each tag in the folder."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(self._opened().get_logdir()).Reload()
        tags = events.Tags()["scalars"]
        return {tag: max((each.step for each in events.Scalars(tag)), default=0) for tag in tags}

    def _purge_from(self, epoch: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        restart = Event(session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):  # TensorBoard takes the first one that it reads for no restart.
            self._opened().file_writer.add_event(restart, epoch)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        """Flush and release the file. A later `log` starts another."""
        if self._writer:
            self._writer.close()
            self._writer = None


def _tag(key: str) -> str:
    phase, _, name = key.partition("_")
    return f"{name}/{phase}" if phase in ("train", "val") else key


class _Discarding:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None
