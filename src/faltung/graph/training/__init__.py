"""Training: a graph's backward pass is another graph, which is derived from its nodes."""
