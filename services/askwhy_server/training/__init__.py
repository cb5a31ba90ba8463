"""The training loop, and the `TrainingTask` interface that each reference network implements."""
