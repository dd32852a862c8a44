"""Triton kernels for any NVIDIA GPU from Ampere on, which also run in Triton's interpreter."""
