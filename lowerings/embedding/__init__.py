"""Lowerings and launchers of the look-ups in packed tables."""
