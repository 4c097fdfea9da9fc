"""Reads annotations into items. Each format is a class, with a place in `registry.py`."""
