"""The interface between `Learner` and a training procedure."""

import math
from abc import ABC, abstractmethod

from torch import Tensor

from xlvin.planning.data.training_data import TrainingData

GRADIENT_STEP_INTERVAL = 320  # the number of env steps that the `gradient_steps` setting refers to

Losses = dict[str, Tensor]


class Trainer(ABC):
    """A procedure that trains a planner's encoder and search on the replay buffer. One call of `fit` is a *fit*."""

    needs_final_fit = False  # whether the fit interval is so long that the last transitions of a run would be wasted

    @abstractmethod
    def get_fit_interval(self, transition_count: int) -> int:
        """Return the default number of env steps until the next fit, after `transition_count` in total."""

    def count_gradient_steps(self, gradient_steps: int, previous_count: int, transition_count: int) -> int:
        """Return the length of a fit, which by default grows with the square root of the new transitions.

        :param gradient_steps: The length for `GRADIENT_STEP_INTERVAL` new transitions.
        :param previous_count: The total number of transitions at the previous fit.
        :param transition_count: The total number now.
        """
        scale = math.sqrt((transition_count - previous_count) / GRADIENT_STEP_INTERVAL)
        return math.ceil(gradient_steps * min(max(scale, 0.5), 4))

    @abstractmethod
    def fit(self, training_data: TrainingData, previous_count: int) -> dict[str, float]:
        """Train, and return the metrics to log. `previous_count` is the number of transitions at the previous fit."""
