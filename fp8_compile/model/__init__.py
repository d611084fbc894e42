"""Read and change an `nn.Module`: names, heads and routers, `quantize_` and the FP8 all-gather."""
