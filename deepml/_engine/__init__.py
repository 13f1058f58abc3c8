"""What all metrics share: state, syncing, faults, and the contract with torchmetrics."""
