"""The ``run`` command: builds a config, trains it, and resumes it."""
