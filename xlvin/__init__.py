"""xlvin: planning for Stable-Baselines3 with a frozen neural executor."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xlvin import envs as envs  # registers the envs with Gymnasium
from xlvin.version import __version__ as __version__

if TYPE_CHECKING:
    from xlvin.agents.algorithm import XLVIN
    from xlvin.agents.callback import WorldModelCallback
    from xlvin.agents.collection import save_world_model
    from xlvin.agents.dqn import XLVINDQNPolicy
    from xlvin.agents.maskable import XLVINMaskablePolicy as XLVINMaskablePolicy
    from xlvin.agents.policy import XLVINPolicy
    from xlvin.agents.sac import XLVINSACPolicy
    from xlvin.executor.algorithms import Algorithm
    from xlvin.executor.edges import Edges
    from xlvin.executor.pretraining.trainer import pretrain
    from xlvin.executor.semirings import Semiring
    from xlvin.executor.storage import load_executor, save_executor
    from xlvin.export.onnx_export import export_onnx
    from xlvin.inspection.explainer import explain
    from xlvin.inspection.grid_plots import draw_plan

# XLVINMaskablePolicy is omitted because importing it requires the contrib extra.
__all__ = [
    "XLVIN",
    "Algorithm",
    "Edges",
    "Semiring",
    "WorldModelCallback",
    "XLVINDQNPolicy",
    "XLVINPolicy",
    "XLVINSACPolicy",
    "draw_plan",
    "explain",
    "export_onnx",
    "load_executor",
    "pretrain",
    "save_executor",
    "save_world_model",
]

# Imported on first use, so that `xlvin --help` does not wait for torch.
_MODULE_BY_EXPORT = {
    "XLVIN": "xlvin.agents.algorithm",
    "WorldModelCallback": "xlvin.agents.callback",
    "XLVINPolicy": "xlvin.agents.policy",
    "XLVINDQNPolicy": "xlvin.agents.dqn",
    "XLVINMaskablePolicy": "xlvin.agents.maskable",
    "XLVINSACPolicy": "xlvin.agents.sac",
    "save_world_model": "xlvin.agents.collection",
    "explain": "xlvin.inspection.explainer",
    "export_onnx": "xlvin.export.onnx_export",
    "draw_plan": "xlvin.inspection.grid_plots",
    "load_executor": "xlvin.executor.storage",
    "save_executor": "xlvin.executor.storage",
    "pretrain": "xlvin.executor.pretraining.trainer",
    "Algorithm": "xlvin.executor.algorithms",
    "Semiring": "xlvin.executor.semirings",
    "Edges": "xlvin.executor.edges",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'xlvin' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
