"""RMSProp: its settings, its arithmetic, and the two ways to call it."""
