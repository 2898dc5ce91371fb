"""Model files, read as far as their headers."""
