"""Random steps, compared with plain `jax.lax.scan` in values and gradients: `python -m tests.engine.fuzz --help`."""
