"""A model with final parameters, one frame at a time. `stepping` gives its step to `compile_step` and `c_files`."""
