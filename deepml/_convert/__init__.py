"""`deepml.convert`: our metrics in the place of torchmetrics' own."""
