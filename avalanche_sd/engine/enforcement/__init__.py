"""Makes optimizer steps obey constraints. It knows nothing of where they come from."""
