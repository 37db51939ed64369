"""The ways to run a loop. None of them knows how a step was traced."""
