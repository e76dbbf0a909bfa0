"""Generators of vector code. Algorithms compose them into steps."""
