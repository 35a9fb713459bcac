"""Sample efficiency and ablations on envs with discrete actions and vector or discrete observations."""
