"""The shipped extensions, one in each file. None depends on a particular method."""
