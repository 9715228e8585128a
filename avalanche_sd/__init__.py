"""Gradient-projection continual learning for Avalanche and PyTorch."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in `__init__.pyi`. Each is imported on first use, so that `Projector`
# does not import Avalanche, and `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
