"""Every private torch name that the package uses, and every difference between torch versions."""

from torch.utils._python_dispatch import _disable_current_modes as real_tensors

__all__ = ["real_tensors"]
