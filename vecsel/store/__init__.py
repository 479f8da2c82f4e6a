"""What an index keeps: segments, the catalogue that lists them, and commits."""
