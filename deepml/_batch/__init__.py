"""What a batch is: options, shapes, sample info, and the layout of its counts."""
