"""The parts of `captioner study`."""
