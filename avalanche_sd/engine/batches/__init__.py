"""Choosing a task's examples, and running batches through a model."""
