"""Features that were computed elsewhere, in place of pictures and clips."""
