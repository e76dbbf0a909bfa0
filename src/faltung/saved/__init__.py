"""Saved models: their file, and running one without a compiler."""
