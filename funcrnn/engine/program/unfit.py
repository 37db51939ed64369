"""How a lowering or a backend declines."""


class Unfit(Exception):
    """It cannot express or run this, and the message says why. From a rule, that completes "`operation` ..."."""
