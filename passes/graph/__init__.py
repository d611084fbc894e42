"""Helpers that read and build the nodes of a graph. None of them is a pass."""
