"""Training: one step, the loop around it, its history, and running a trained model."""
