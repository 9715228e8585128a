"""Learning without task labels: a masked loss, and a classifier from statistics of the features."""
