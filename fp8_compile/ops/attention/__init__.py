"""Attention without gradients, on FP8 keys and values."""
