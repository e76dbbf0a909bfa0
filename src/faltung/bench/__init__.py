"""The benchmark library: workloads and their notations, peers, timing and charts."""
