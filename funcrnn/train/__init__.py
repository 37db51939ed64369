"""Training: batches, one step, the loop that joins them, and the files that it writes."""
