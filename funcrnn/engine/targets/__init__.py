"""The ways to run a loop. None of them knows how a step was traced."""

UNTRIED = 'the general kernel has never run on a GPU, so only backend="fused" and backend="compiled" pick it'
