"""Rewrites from FX graph to FX graph. `pipeline.py` has their order."""
