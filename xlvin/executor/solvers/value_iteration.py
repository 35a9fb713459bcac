"""Synchronous Bellman backups, and the criteria that decide when the values have converged.

A *processor* computes a backup on state latents, with a network or exactly. A message combines a *successor term*,
projected from the latents of an action's successors, with a *reward term*. Shapes: S states, A actions, H latent width.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from xlvin.errors import ConvergenceError
from xlvin.executor.graph import SparseGraph
from xlvin.executor.matrices import check_trace_size
from xlvin.executor.processor import ExactProcessor, Processor
from xlvin.executor.solvers.undiscounted import select_terminating_policy

CONVERGENCE_CHECK_INTERVAL = 16  # steps
MESSAGE_CHUNK_SIZE_FLOATS = 2**16  # small enough for the CPU cache
MAX_PEAK_RATIO = 1e3  # caps the value scale, so that an earlier, larger value cannot loosen the criterion much


def get_min_reward_magnitude(rewards: np.ndarray) -> float:
    """Return the smallest nonzero absolute value in `rewards`, or 1 if all are zero."""
    return float(np.abs(rewards[rewards != 0]).min()) if rewards.any() else 1.0


class ValueIteration:
    """The state of value iteration on one MDP, starting from zero values.

    Convergence is tested per state, relative to that state's *value scale*: the peak magnitude of its value so far,
    capped at `MAX_PEAK_RATIO` times the larger of its current magnitude and the smallest nonzero reward magnitude. A
    state far from any reward has a tiny value, whose changes a threshold relative to the largest value would miss.

    :param processor: A processor of value iteration, in float64 on the CPU.
    :param transitions: [S * A, S], `gamma` times the probabilities. Row `s * A + a` is action a in state s.
    :param gamma: The discount factor.
    :param change_threshold: The change in one step, relative to the value scale, at which a state has converged.
    :param max_steps: The limit on the total number of steps.
    :param record: Whether to append the values of every step to `trace`.
    """

    def __init__(
        self,
        processor: Processor,
        transitions: sparse.csr_array,
        gamma: float,
        change_threshold: float,
        max_steps: int,
        record: bool,
    ) -> None:
        self.processor = processor
        self.transitions = transitions
        self.gamma = gamma
        self.change_threshold = change_threshold
        self.max_steps = max_steps
        self.record = record
        self.state_count = transitions.shape[1]
        self.step_count = 0
        # [H]. Decoding is linear, so `message @ readout` is the Q-value of the message's action.
        self.readout = processor.decode_messages(torch.eye(processor.width, dtype=torch.float64))[:, 0].contiguous()
        self.reset_values()
        self.trace = [self.values]

    def reset_values(self) -> None:
        """Set every state's value to zero."""
        self.latent = self.processor.encode(torch.zeros(self.state_count, 1, dtype=torch.float64))

    @property
    def values(self) -> np.ndarray:
        """The current state values, [S]."""
        return self._decode_values(self.latent)

    @property
    def action_values(self) -> np.ndarray:
        """The Q-values, [S, A], that the current state values imply."""
        return torch.cat([messages @ self.readout for messages in self._compute_message_chunks()]).numpy()

    def run_until_converged(self, rewards: np.ndarray) -> bool:
        """Apply Bellman backups, starting from the current values.

        :param rewards: [S, A], the expected reward of each state and action.
        :return: True once the values converge, or False if they oscillate periodically (possible only at `gamma` = 1).
        :raises ConvergenceError: If the values overflow, or the step count reaches `max_steps`.
        """
        self._set_rewards(rewards)
        peak_magnitudes = np.zeros(self.state_count)
        checkpoint_values = None  # the earlier values that cycle detection compares with
        last_propagation_step = None
        for step in range(1, self.max_steps - self.step_count + 1):
            previous_latent = self.latent
            self._apply_backup()
            if step % CONVERGENCE_CHECK_INTERVAL != 1 and self.step_count < self.max_steps:
                continue
            values = self.values
            if not np.isfinite(values).all():
                raise ConvergenceError(
                    f"The values overflowed by step {self.step_count:,}. Check that the executor is fully trained."
                )
            changes = np.abs(values - self._decode_values(previous_latent))
            peak_magnitudes = np.maximum(peak_magnitudes, np.abs(values))
            max_scales = MAX_PEAK_RATIO * np.maximum(np.abs(values), self.min_reward_magnitude)
            self.value_scales = np.minimum(peak_magnitudes, max_scales)
            if (changes <= self.change_threshold * self.value_scales).all():
                return True
            if changes.max() <= self.change_threshold * peak_magnitudes.max():
                # A value that is zero up to rounding never passes the per-state test, so retry with the scales of the
                # state's successors. The retry costs up to S sparse products, so it runs once every S steps.
                last_propagation_step = last_propagation_step or step
                if step - last_propagation_step >= self.state_count:
                    last_propagation_step = step
                    if (changes <= self.change_threshold * self._propagate_scales(self.action_values.argmax(1))).all():
                        return True
            if self.gamma == 1:  # Brent's cycle detection
                if checkpoint_values is not None and self._is_periodic(values, checkpoint_values, changes, step):
                    return False
                if (step // CONVERGENCE_CHECK_INTERVAL).bit_count() == 1:
                    checkpoint_values = values
        raise ConvergenceError(
            f"The values had not converged after {self.max_steps:,} steps at gamma={self.gamma}. Increase max_steps or "
            "reduce gamma."
        )

    def select_policy(self) -> np.ndarray | None:
        """Return a greedy policy, [S], that attains the converged values, or None if none was found."""
        action_values = self.action_values
        if self.gamma < 1:
            return action_values.argmax(1)
        # With no discounting, the error of each step accumulates.
        tolerance = self.change_threshold * max(self.step_count, CONVERGENCE_CHECK_INTERVAL)
        scales = self._propagate_scales(action_values.argmax(1))
        policy, terminates = select_terminating_policy(self.transitions, self.rewards, action_values, scales, tolerance)
        if terminates:
            return policy
        # The return over k steps is V - P^k V, so a recurrent class whose rewards average zero can also attain V.
        tail_values = self.values
        policy_transitions = self._get_policy_transitions(policy)
        for _ in range(self.step_count):
            tail_values = policy_transitions @ tail_values
        return policy if (np.abs(tail_values) <= tolerance * scales).all() else None

    def _set_rewards(self, rewards: np.ndarray) -> None:
        """Store `rewards`, split the MDP into chunks of states, and cache each chunk's reward term."""
        self.rewards = rewards
        self.min_reward_magnitude = get_min_reward_magnitude(rewards)
        graph = SparseGraph(
            offsets=torch.tensor(self.transitions.indptr, dtype=torch.long),
            successors=torch.tensor(self.transitions.indices, dtype=torch.long),
            weights=torch.from_numpy(self.transitions.data),
            rewards=torch.tensor(rewards.copy()[..., None]),
        )
        action_count = rewards.shape[1]
        states_per_chunk = max(MESSAGE_CHUNK_SIZE_FLOATS // (action_count * self.processor.width), 1)
        self.chunks = [
            (chunk, self.processor.project_rewards(chunk.rewards)) for chunk in graph.split_nodes(states_per_chunk)
        ]
        # The row of each state's first action in a chunk's flattened messages.
        self.state_row_offsets = np.arange(min(states_per_chunk, self.state_count)) * action_count

    def _compute_message_chunks(self) -> Iterator[Tensor]:
        """Yield the messages of each chunk of states, [chunk size, A, H]."""
        successor_terms = self.processor.project_latent(self.latent)
        return (
            self.processor.combine_terms(chunk.gather_neighbors(successor_terms), reward_term)
            for chunk, reward_term in self.chunks
        )

    def _apply_backup(self) -> None:
        best_messages = [self._select_best_messages(messages) for messages in self._compute_message_chunks()]
        self.latent = self.processor.update(torch.cat(best_messages))
        self.step_count += 1
        if self.record:
            check_trace_size(self.step_count, self.state_count)
            self.trace.append(self.values)

    def _select_best_messages(self, messages: Tensor) -> Tensor:
        """Return each state's message with the highest decoded Q-value, [chunk size, A, H] to [chunk size, H].

        A per-feature maximum would also pick up the rounding error of suboptimal messages of large magnitude.
        """
        if isinstance(self.processor, ExactProcessor):  # its messages are Q-values, so amax is equivalent and faster
            return messages.amax(1)
        actions = (messages @ self.readout).numpy().argmax(1)
        flat_messages = messages.numpy().reshape(-1, self.processor.width)
        return torch.from_numpy(flat_messages.take(self.state_row_offsets[: len(actions)] + actions, 0))

    def _decode_values(self, latent: Tensor) -> np.ndarray:
        return self.processor.decode(latent).numpy()[:, 0].copy()  # a view would keep the unused columns in memory

    def _get_policy_transitions(self, policy: np.ndarray) -> sparse.csr_array:
        return self.transitions[np.arange(self.state_count) * self.rewards.shape[1] + policy]

    def _propagate_scales(self, policy: np.ndarray) -> np.ndarray:
        """Return the value scales, [S], increased to cover the rounding error that each state inherits.

        Each scale is at least the smallest nonzero reward magnitude, and is raised towards the discounted expected
        scale of the state's successors under `policy`.
        """
        scales = np.maximum(self.value_scales, self.min_reward_magnitude)
        policy_transitions = self._get_policy_transitions(policy)
        for _ in range(self.state_count):
            successor_scales = policy_transitions @ scales
            if (successor_scales <= 2 * scales).all():
                break
            scales = np.maximum(scales, successor_scales)
        return scales

    def _is_periodic(self, values: np.ndarray, checkpoint_values: np.ndarray, changes: np.ndarray, step: int) -> bool:
        """Return whether `values` are back at `checkpoint_values`, although the last step's `changes` are large."""
        tolerances = self.change_threshold * step * np.maximum(self.value_scales, self.min_reward_magnitude)
        is_at_checkpoint = (np.abs(values - checkpoint_values) <= tolerances).all()
        return bool(is_at_checkpoint and (changes > CONVERGENCE_CHECK_INTERVAL * tolerances).any())
