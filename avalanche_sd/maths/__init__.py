"""Linear algebra on covariances and subspaces, independent of any model.

Unless noted otherwise, it runs on the CPU in float64.
"""
