"""Where requests become absurd. Each limit is checked before the work or memory that it bounds."""

MOST_PARTS = 1 << 15  # of a problem, each planned apart: 32 x 32 x 32 stride phases
MOST_TERMS = 1 << 28  # of one output. They are summed in one task, which Ctrl-C cannot end
MOST_NODES = 200_000  # of a graph
