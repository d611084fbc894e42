"""The kernels that keep cached FP8 copies of weights fresh."""
