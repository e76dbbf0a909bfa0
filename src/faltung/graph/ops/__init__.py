"""What a node can do. Each operation infers its shape and lowers itself to steps."""
