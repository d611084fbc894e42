"""Frozen data: options, recipes, formats, name patterns and the table of devices."""
