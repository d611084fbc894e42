"""Triton functions and launch helpers that several kernels use."""
