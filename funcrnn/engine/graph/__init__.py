"""A step as a flat graph, the loop around it, and what can be told from the graph alone."""
