"""Lowerings of the ops that find amaxes, quantize and dequantize."""
