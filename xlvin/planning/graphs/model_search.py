"""The searches of a fitted planner that has an actor and a critic."""

import torch
from torch import Tensor

from xlvin.executor.processor import Processor
from xlvin.planning.config import LandmarkConfig
from xlvin.planning.data.actions import ActionCodec
from xlvin.planning.data.history import compute_current_size
from xlvin.planning.graphs.landmarks import LandmarkGraph
from xlvin.planning.graphs.search import FittedSearch, Plan, TreeSearch
from xlvin.planning.graphs.tree import Level, Tree
from xlvin.planning.models.actor import make_actor_and_critic
from xlvin.planning.models.blend import ModelBlend
from xlvin.planning.models.critic import Critic
from xlvin.planning.models.proposals import Candidates, pair_states_with_actions
from xlvin.planning.models.world_model import WorldModel
from xlvin.planning.settings import PlannerSettings

MAX_LEVEL_SIZE = 100  # a level below the root expands all actions only if it then has at most this many edges


class ActorCriticSearch(FittedSearch):
    """What `ActorCriticTrainer` needs from a search."""

    explores_systematically = False
    candidates: Candidates  # also the actor
    critic: Critic
    has_constant_reward: Tensor  # true while all rewards are equal and no episode has terminated

    @property
    def must_explore(self) -> bool:
        return bool(self.has_constant_reward)

    @property
    def exploration_reliability(self) -> float:
        return 0.0

    def estimate_values(self, states: Tensor) -> Tensor:
        """Return the critic's value of the actor's action in each state, [N, D] to [N, 1]."""
        if self.candidates.enumerates_all_actions:
            return self.candidates.evaluate_candidates(states, self.critic)[1].amax(1, keepdim=True)
        return self.critic.forward(states, self.candidates.select_actions(states, self.critic))

    def compute_masks(self, states: Tensor, known_masks: Tensor | None) -> Tensor | None:
        support = self.candidates.support
        if support is None or not support.is_active or support.category_counts is None:
            return known_masks
        return support.compute_masks(states, known_masks)

    def propose_root_actions(self, states: Tensor) -> Tensor:
        """Return the root's candidates, [N, A, F]. Enumerated actions keep their order, and `Plan.masks` applies."""
        candidates = self.candidates.forward(states)
        return candidates if self.candidates.enumerates_all_actions else self.candidates.restrict(states, candidates)


class ModelFreeSearch(ActorCriticSearch):
    """The search for `executor="none"`. It has no world model and no graph: the critic scores the candidates."""

    executor = None

    def __init__(self, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        super().__init__()
        self.candidates, self.critic = make_actor_and_critic(actions, state_size, settings)
        self.register_buffer("has_constant_reward", torch.tensor(True))

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        candidates = self.propose_root_actions(states)
        values = self.critic.evaluate_candidates(states, candidates)
        root = values.amax(1, keepdim=True) / self.critic.value_scale
        return Plan(values.unsqueeze(-1), root, None, None if self.candidates.enumerates_all_actions else candidates)


class ModelSearch(TreeSearch, ActorCriticSearch):
    """A tree on the world model, whose backups blend in the critic's estimates at every level.

    The root expands every candidate. Deeper levels expand all enumerated actions while the tree is small, and otherwise
    follow the actor. The critic's estimates at the root bypass the executor, so `skip=False` omits them.
    """

    def __init__(self, executor: Processor, state_size: int, actions: ActionCodec, settings: PlannerSettings) -> None:
        candidates, critic = make_actor_and_critic(actions, state_size, settings)
        branching_factors = _get_branching_factors(candidates, settings.depth or 1)
        super().__init__(
            executor, candidates, branching_factors, max(state_size + actions.size, 3 * settings.resolved_hidden_size)
        )
        self.critic, self.has_skip_connection = critic, settings.skip
        predicted_size = compute_current_size(state_size, settings.history_length, actions.size)
        self.world_model = WorldModel(state_size, actions.size, settings.resolved_hidden_size, predicted_size)
        self.blend = ModelBlend()
        self.landmarks = LandmarkGraph(state_size, LandmarkConfig()) if settings.memory else None
        self.register_buffer("has_constant_reward", torch.tensor(True))

    @property
    def trace_decay(self) -> float:
        """The weight of a backed-up action value against the critic's estimate."""
        return self.blend.weight

    @property
    def exploration_reliability(self) -> float:
        return 0.0 if self.landmarks is None else float(self.landmarks.reliability)

    def forward(self, states: Tensor, optimistic: bool = False) -> Plan:
        plan = self.plan(states, self.depth)
        if not optimistic or self.landmarks is None or not self.landmarks.reliability:
            return plan
        candidates = self.candidates.forward(states)
        if plan.candidates is not None:  # the tree expanded other candidates
            candidates = self.propose_landmark_actions(states)
            action_values = self.critic.evaluate_candidates(states, candidates).unsqueeze(-1)
            plan = plan._replace(action_values=action_values, candidates=candidates)
        chunks = zip(states.split(self.tree_chunk_size), candidates.split(self.tree_chunk_size), strict=True)
        bonuses = torch.cat([self.landmarks.compute_bonuses(self.world_model, *chunk) for chunk in chunks])
        return plan._replace(action_values=plan.action_values + bonuses.unsqueeze(-1))

    def propose_landmark_actions(self, states: Tensor) -> Tensor:
        """Return the actions of the landmark graph's edges from `states`, [N, A, F]."""
        return self.candidates.restrict(states, self.candidates.propose_exploratory_actions(states))

    def plan_deeper(self, states: Tensor) -> Plan:
        return self.plan(states, self.depth + 1)

    def expand_tree(self, states: Tensor, depth: int) -> Tree:
        model, actor, critic = self.world_model, self.candidates, self.critic
        level_actions: list[Tensor] = []
        pairs, steps = [], []
        for branching_factor in _get_branching_factors(actor, depth):
            if not level_actions:
                actions = self.propose_root_actions(states)
            elif branching_factor > 1:
                actions = actor.restrict(states, actor.forward(states))
            else:
                actions = actor.select_actions(states, critic).unsqueeze(1)
            level_actions.append(actions)
            pairs.append(pair_states_with_actions(states, actions))
            steps.append(model.predict_dynamics(*pairs[-1]))
            states = steps[-1].next_states
        pairs.append((states, actor.select_actions(states, critic)))
        sizes = [pair[0].shape[0] for pair in pairs]
        *estimates, leaf_values = critic.forward(*map(torch.cat, zip(*pairs, strict=True))).split_with_sizes(sizes)
        rewards, continuations = model.predict_outcomes(steps)
        level_rewards = rewards.split_with_sizes(sizes[:-1])
        level_weights = (model.gamma * continuations).split_with_sizes(sizes[:-1])
        levels = []
        for index, actions in enumerate(level_actions):
            shape = (-1, actions.shape[1], 1)
            level_estimates = estimates[index].view(shape) if index or self.has_skip_connection else None
            levels.append(
                Level(level_weights[index].view(shape), level_rewards[index].view(shape), actions, level_estimates)
            )
        return Tree(levels, leaf_values, self.trace_decay)


def _get_branching_factors(candidates: Candidates, depth: int) -> list[int]:
    """Return the number of actions per node at each of `depth` levels."""
    return [
        candidates.count
        if level == 0 or (candidates.enumerates_all_actions and candidates.count ** (level + 1) <= MAX_LEVEL_SIZE)
        else 1
        for level in range(depth)
    ]
