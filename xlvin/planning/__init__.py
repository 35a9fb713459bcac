"""The planner and its learner. This package does not depend on SB3.

Shapes: B batch size, D state size, A candidate actions per state, F features per action, C channels and H latent width
of the executor, N nodes at one level of all B trees.
"""
