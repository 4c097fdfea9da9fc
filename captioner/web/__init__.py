"""The review page and the captioning server."""
