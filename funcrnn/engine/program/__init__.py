"""The typed instructions that native backends run. No jaxpr gets this far."""
