"""What is worked out from a file once, and kept: digests, checks and features."""
