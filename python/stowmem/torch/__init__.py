"""PyTorch's tensors on stowmem: call `install()` before the model is made."""

from ._activations import spill_activations
from ._install import device, install
from ._sleep import sleep, tag, wake

__all__ = ["device", "install", "sleep", "spill_activations", "tag", "wake"]
