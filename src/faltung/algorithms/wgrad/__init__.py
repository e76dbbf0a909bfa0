"""How a weight gradient is cut into patches and shares, which every algorithm uses."""
