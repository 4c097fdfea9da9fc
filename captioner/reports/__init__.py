"""The parts of `captioner report`."""
