"""The arithmetic on a batch: tensors in, tensors out, and no state."""

from deepml._kernels import threads as threads  # It has to be imported before any fork.
