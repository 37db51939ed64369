"""The typed instructions that native backends run, each kind beside its NumPy oracle. No jaxpr gets this far."""
