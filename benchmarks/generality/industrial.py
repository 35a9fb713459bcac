"""Two stochastic industrial envs. `get_reference_action()` returns the action of a reference policy."""

from collections import deque
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.stats import norm

type StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]

HOURS = np.arange(24)
MEAN_PRICES = 50 + 30 * np.exp(-((HOURS - 8) ** 2) / 4) + 60 * np.exp(-((HOURS - 19) ** 2) / 5)
MEAN_PRICES -= 25 * np.exp(-((HOURS - 13) ** 2) / 6) + 20 * np.exp(-((HOURS - 3) ** 2) / 8)
PRICE_AUTOCORRELATION = 0.8
PRICE_NOISE_STD = 5.0
EFFICIENCY = 0.95
CAPACITY_MWH = 4.0
CHARGE_GRID = np.linspace(0, CAPACITY_MWH, 9)
DEVIATION_GRID = np.linspace(-30, 30, 31)


class InventoryEnv(gym.Env):
    """Lost-sales inventory with Poisson demand and a lead time of 2. The observation is (stock, outstanding order)."""

    DEMAND_MEAN = 5
    MAX_ORDER = 10
    MAX_STOCK = 60
    HOLDING_COST = 1.0
    LOST_SALE_COST = 9.0
    BASE_STOCK_LEVEL = 19

    observation_space = spaces.Box(0, MAX_STOCK, (2,), np.float32)
    action_space = spaces.Discrete(MAX_ORDER + 1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start with 10 units in stock and one order outstanding."""
        super().reset(seed=seed)
        self.stock = 10
        self.orders = deque([self.DEMAND_MEAN])
        return self._get_observation(), {}

    def step(self, action: int) -> StepResult:
        """Serve the demand, order `action` units, and receive the oldest order."""
        demand = self.np_random.poisson(self.DEMAND_MEAN)
        lost_sales, remaining_stock = max(demand - self.stock, 0), max(self.stock - demand, 0)
        self.orders.append(int(action))
        self.stock = min(remaining_stock + self.orders.popleft(), self.MAX_STOCK)
        cost = self.HOLDING_COST * remaining_stock + self.LOST_SALE_COST * lost_sales
        return self._get_observation(), -float(cost), False, False, {}

    def get_reference_action(self) -> int:
        """Return the order of the base-stock policy."""
        return int(np.clip(self.BASE_STOCK_LEVEL - self.stock - sum(self.orders), 0, self.MAX_ORDER))

    def _get_observation(self) -> np.ndarray:
        return np.array([self.stock, *self.orders], np.float32)


class BatteryEnv(gym.Env):
    """One day of arbitrage with a 1 MW, 4 MWh battery. The observation is (hour, charge, price)."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        """Start at hour 0 with an empty battery."""
        super().reset(seed=seed)
        self.hour, self.charge, self.deviation = 0, 0.0, self.np_random.normal(0, 8)
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> StepResult:
        """Charge or discharge for one hour at the current price."""
        next_charge = float(np.clip(self.charge + action[0], 0, CAPACITY_MWH))
        revenue = _compute_revenue(np.asarray(next_charge - self.charge), MEAN_PRICES[self.hour] + self.deviation)
        self.hour, self.charge = self.hour + 1, next_charge
        self.deviation = PRICE_AUTOCORRELATION * self.deviation + self.np_random.normal(0, PRICE_NOISE_STD)
        return self._get_observation(), float(revenue), self.hour == 24, False, {}

    def get_reference_action(self) -> np.ndarray:
        """Return the action of the policy that stochastic dynamic programming finds."""
        charge_index = abs(CHARGE_GRID - self.charge).argmin()
        deviation_index = abs(DEVIATION_GRID - self.deviation).argmin()
        next_charge = CHARGE_GRID[_solve_battery_policy()[self.hour, charge_index, deviation_index]]
        return np.array([next_charge - self.charge], np.float32)

    def _get_observation(self) -> np.ndarray:
        return np.array([self.hour, self.charge, MEAN_PRICES[self.hour % 24] + self.deviation], np.float32)


def _compute_revenue(charge_change: np.ndarray, price: np.ndarray | np.float64) -> np.ndarray:
    """Return the revenue of changing the charge by `charge_change` MWh at `price`."""
    return -price * np.where(charge_change > 0, charge_change / EFFICIENCY, charge_change * EFFICIENCY)


@cache
def _solve_battery_policy() -> np.ndarray:
    """Return the optimal next charge index for each (hour, charge index, deviation index), by backward induction."""
    transition = norm.pdf(DEVIATION_GRID, PRICE_AUTOCORRELATION * DEVIATION_GRID[:, None], PRICE_NOISE_STD)
    transition /= transition.sum(1, keepdims=True)
    changes = (CHARGE_GRID[None] - CHARGE_GRID[:, None])[..., None]
    values = np.zeros((len(CHARGE_GRID), len(DEVIATION_GRID)))
    policy: list[np.ndarray] = []
    for hour in reversed(HOURS):
        action_values = _compute_revenue(changes, MEAN_PRICES[hour] + DEVIATION_GRID) + values @ transition.T
        action_values = np.where(abs(changes) <= 1, action_values, -np.inf)
        values = action_values.max(1)
        policy.insert(0, action_values.argmax(1))
    return np.array(policy)
