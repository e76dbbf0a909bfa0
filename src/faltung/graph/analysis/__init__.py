"""Questions about a graph that leave it as it is."""
