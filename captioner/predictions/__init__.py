"""Makes captions for files, writes and reads them, and scores them."""
