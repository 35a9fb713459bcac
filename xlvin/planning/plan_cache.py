"""A cache of plans by observation, which is valid while the planner's parameters are unchanged."""

from collections.abc import Callable

import torch
from torch import Tensor

from xlvin.planning.graphs.search import Plan

MAX_PLANS = 100_000
MAX_FLOATS = 2**26


class PlanCache:
    """Avoid repeated searches: PPO evaluates each observation once to act, and then once per epoch.

    The cache is cleared when it exceeds `MAX_PLANS` or `MAX_FLOATS`.
    """

    def __init__(self) -> None:
        self.plans: dict[int, tuple[Tensor, ...]] = {}  # the key is a hash, because an observation can be large
        self.field_names: list[str] = []  # the fields of `Plan` that are not None
        self.float_count = 0

    def __call__(self, observations: Tensor, compute_plan: Callable[[Tensor], Plan]) -> Plan:
        """Return the plan for `observations`, [B, ...]. Call `compute_plan` only on the rows that are not cached."""
        if len(self.plans) > MAX_PLANS or self.float_count > MAX_FLOATS:
            self.plans, self.float_count = {}, 0
        keys = [hash(row.tobytes()) for row in observations.cpu().numpy()]
        if missing_rows := [row for row, key in enumerate(keys) if key not in self.plans]:
            plan = compute_plan(observations[missing_rows])
            fields = {name: tensor for name, tensor in plan._asdict().items() if tensor is not None}
            self.field_names = list(fields)
            self.float_count += sum(tensor.numel() for tensor in fields.values())
            self.plans.update(zip((keys[row] for row in missing_rows), zip(*fields.values(), strict=True), strict=True))
        columns = zip(*(self.plans[key] for key in keys), strict=True)
        return Plan(**{name: torch.stack(column) for name, column in zip(self.field_names, columns, strict=True)})
