"""`python -m fp8_compile.check`: run every kernel and recipe against its reference."""
