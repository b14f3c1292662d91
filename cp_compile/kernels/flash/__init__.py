"""The Triton kernel: one flash-attention template, with the mask and the score function inlined."""

from cp_compile.kernels.flash.launch import backward, forward, supports

__all__ = ["backward", "forward", "supports"]
