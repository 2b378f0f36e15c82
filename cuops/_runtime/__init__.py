"""From source text to a launch: plans, compilation, devices and the fault record. Knows nothing of the ops."""
