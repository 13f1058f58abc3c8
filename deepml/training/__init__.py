"""The Trainer and its parts. Only `deepml.Trainer` is public."""
