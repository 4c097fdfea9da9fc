"""Fetches TGIF's clips."""
