"""``python -m benchmarks.page`` rebuilds the tables of the results page and the README."""
