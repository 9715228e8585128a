"""Readers for data sets in the layouts in which they are distributed.

Nothing in this package writes to the user's copy of a data set.
"""
