"""The shipped extensions, one in each file.

``NormEWC`` and ``Distillation`` are parts of the null-space methods. Users add the others.
"""
