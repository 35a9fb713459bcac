"""The encoder of an observation with its history. `xlvin.planning.data.history` defines the layout."""

import torch
from gymnasium import spaces
from torch import Tensor

from xlvin.planning.data.history import start_history
from xlvin.planning.data.observations import count_elements
from xlvin.planning.data.training_data import Batch
from xlvin.planning.encoders.vectors import Encoder


class HistoryEncoder(Encoder):
    """Apply the encoder `first` to the current observation and to each earlier one, and keep the actions and flags."""

    def __init__(self, first: Encoder, space: spaces.Space, history_length: int, action_size: int) -> None:
        super().__init__()
        self.first, self.learned = first, first.learned
        self.history_length, self.action_size = history_length, action_size
        self.element_count = count_elements(space)
        self.observation_shape = space.shape or (self.element_count,)
        self.size = first.size + history_length * (first.size + action_size + 1)

    def update_statistics(self, sample: Batch) -> None:
        observations, successors = map(self.get_current_observations, (sample.observations, sample.successors))
        self.first.update_statistics(sample._replace(observations=observations, successors=successors))

    def get_current_observations(self, inputs: Tensor) -> Tensor:
        """Return the observations in `inputs` without their histories."""
        return inputs[:, : self.element_count].reshape(-1, *self.observation_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        """Encode `inputs`. Observations without a history are taken to start their episodes."""
        inputs = inputs.reshape(inputs.shape[0], -1)
        if inputs.shape[1] == self.element_count:
            inputs = torch.cat([inputs, start_history(inputs, self.history_length, self.action_size)], 1)
        states = self.first.forward(self.get_current_observations(inputs))
        steps = inputs[:, self.element_count :].reshape(-1, self.element_count + self.action_size + 1)
        earlier_states = self.first.forward(self.get_current_observations(steps))
        history = torch.cat([earlier_states, steps[:, self.element_count :].to(states.dtype)], 1)
        return torch.cat([states, history.view(-1, self.size - self.first.size)], 1)

    def decode(self, states: Tensor) -> Tensor:
        return self.first.decode(states[:, : self.first.size])
