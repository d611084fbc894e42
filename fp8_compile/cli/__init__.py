"""The command `fp8-compile`."""
