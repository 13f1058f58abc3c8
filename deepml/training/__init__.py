"""The Trainer and its parts. Only `deepml.Trainer` and `deepml.Output` are public."""
