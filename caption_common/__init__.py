"""Plumbing that several packages share. It imports none of them, and nothing slow."""
