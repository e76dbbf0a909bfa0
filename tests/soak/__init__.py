"""A seeded random campaign. `python -m soak --help`, with this folder's parent on the path."""
