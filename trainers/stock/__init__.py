"""Trains the captioners of transformers itself."""
