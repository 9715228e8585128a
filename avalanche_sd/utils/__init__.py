"""General helpers. This file imports nothing, so that ``--help`` does not load torch."""
