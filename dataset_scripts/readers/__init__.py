"""Reads annotations into items. Each format has a module, and a place in `registry.py`."""
