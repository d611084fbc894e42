"""Lowerings of the ops for experts."""
