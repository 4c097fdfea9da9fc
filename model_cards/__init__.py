"""Model cards, rendered from the record of a training run."""
