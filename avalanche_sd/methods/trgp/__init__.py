"""Trust Region Gradient Projection: its subspaces, and its learned scaling matrices."""
