"""The methods of `Graph`, by subject. Each class adds to the one before."""
