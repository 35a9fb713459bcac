"""The README and the manual: their code runs, their links resolve, and they cover the public API."""

import re
from functools import partialmethod
from pathlib import Path

import pytest
from stable_baselines3 import PPO

import xlvin
from xlvin.planning.training.actor_critic import ActorCriticTrainer

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SHORT_RUN_STEPS = 10  # enough for one fit


def test_api_reference_lists_every_export():
    text = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    assert [name for name in xlvin.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_code_blocks_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name != "tutorial.md":  # the tutorial asserts that its agent learns, so it needs full training
        monkeypatch.setattr("xlvin.planning.learner.MAX_FIT_GRADIENT_STEPS", 1)
        monkeypatch.setattr(ActorCriticTrainer, "get_fit_interval", lambda _, count: 1000 if count else SHORT_RUN_STEPS)
        monkeypatch.setattr("xlvin.planning.offline.DEFAULT_GRADIENT_STEP_RANGE", (2, 2))
        monkeypatch.setattr(PPO, "__init__", partialmethod(PPO.__init__, n_steps=64))
    text = page.read_text(encoding="utf-8")
    link_targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in link_targets if not (page.parent / target).exists()] == []
    for module_name in re.findall(r"^import (ale_py|onnxruntime)", text, re.MULTILINE):
        pytest.importorskip(module_name)
    namespace = {}
    for code_block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        # Shortens `learn(N)` to one fit or rollout. `learn(total_timesteps=N)`, as in the tutorial, is not shortened.
        exec(re.sub(r"\.learn\([\d_]+", f".learn({SHORT_RUN_STEPS}", code_block), namespace)
