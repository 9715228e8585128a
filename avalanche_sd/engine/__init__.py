"""The projection engine: from a model's inputs to constrained steps. It names no method."""
