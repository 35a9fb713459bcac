"""Train the decoder and the skip connection by policy distillation. `XLVIN` uses this instead of a policy gradient.

The decoder maps a *plan*, the action values that the planner's search computes, to logits and a state value. The skip
connection is an MLP whose features of the observation reach the decoder without passing through the search.
"""

from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from xlvin.agents.policy import XLVINPolicy
from xlvin.planning.data.observations import split_into_dict
from xlvin.planning.data.training_data import TrainingData
from xlvin.planning.graphs.search import FittedSearch
from xlvin.planning.training.optimization import run_gradient_steps
from xlvin.planning.training.trainer import Losses

BATCH_SIZE = 32
GRADIENT_STEPS = 10
ADAM_EPSILON = 1e-3  # large, so that Adam does not amplify the tiny gradients of logits that match the teacher's


@torch.no_grad()
def distill_deeper_search(policy: XLVINPolicy, training_data: TrainingData, learning_rate: float) -> dict[str, float]:
    """Train the policy's logits and value to match a teacher: the same planner, one level deeper where that is cheap.

    :param policy: The policy to update. The planner's encoder and search, including the world model, do not change.
    :param training_data: The stored transitions, from which one batch of observations is sampled.
    :param learning_rate: The peak learning rate.
    :return: The means of `policy_loss` and `critic_loss` over the gradient steps.
    """
    planner = policy.planner
    decoder = planner.decoder
    observations = training_data.get_column("observations", training_data.sample_indices(BATCH_SIZE))
    student_plan = planner.plan(observations)._replace(masks=None)  # like the teacher's
    teacher_plan = cast(FittedSearch, planner.search).plan_deeper(planner.encoder(observations))
    target_values = teacher_plan.action_values.amax(1)
    has_logit_per_action = decoder.has_logit_per_action  # true for a Discrete space whose actions are all searched
    if has_logit_per_action:
        target_logits = decoder.compute_advantages(teacher_plan)[..., 0].log_softmax(1)
    else:
        target_logits = decoder.compute_candidate_logits(teacher_plan)  # for a Box, the mean action
    value_scale = target_values.abs().max().clamp(min=1e-30)
    sb3_observations = split_into_dict(planner.remove_histories(observations), planner.observation_space)

    def compute_policy_loss(logits: Tensor) -> Tensor:
        if has_logit_per_action:
            return F.kl_div(logits.log_softmax(1), target_logits, reduction="batchmean", log_target=True)
        # If the targets are bimodal, L1 converges to one mode (the median), whereas MSE would average the modes.
        return F.l1_loss(logits, target_logits)

    def generate_losses() -> Iterator[Losses]:
        while True:
            output = decoder(student_plan, policy.compute_skip_features(sb3_observations, student_plan))
            yield {
                "policy_loss": compute_policy_loss(output.logits),
                "critic_loss": F.smooth_l1_loss(output.value / value_scale, target_values / value_scale),
            }

    frozen_parameters = {*planner.encoder.parameters(), *planner.search.parameters()}
    student_parameters = [parameter for parameter in policy.parameters() if parameter not in frozen_parameters]
    return run_gradient_steps(student_parameters, generate_losses(), GRADIENT_STEPS, learning_rate, ADAM_EPSILON)
