"""What is saved: checkpoints, model files and architectures. docs/file-format.md is the specification."""
