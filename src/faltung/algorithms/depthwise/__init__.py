"""Direct sums for groups of few channels, with a group in each lane."""
