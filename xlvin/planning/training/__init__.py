"""The training procedures that `Learner` runs."""
