"""Learning from sentences that have no pictures, and learning new words."""
