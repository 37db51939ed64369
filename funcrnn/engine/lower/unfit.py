"""How a lowering declines."""


class Unfit(Exception):
    """A program cannot express this. From a rule, the message completes "`operation` ..."."""
