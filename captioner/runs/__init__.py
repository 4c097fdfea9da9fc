"""One training run: its settings, its data, its start, its stages and its folder."""
