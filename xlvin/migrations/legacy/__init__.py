"""The forward passes of the fitted planners of model formats 1 and 2, whose weights the current ones cannot express."""
