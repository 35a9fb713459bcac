"""Gymnasium envs whose tasks require planning. Importing `xlvin` registers them."""

from gymnasium import register
from gymnasium.envs.registration import WrapperSpec

_TIME_LIMIT_WRAPPER = WrapperSpec("SyncTimeLimit", "xlvin.envs.time_limit:SyncTimeLimit", {})
# `make_minigrid` applies this wrapper itself. Gymnasium requires the spec to list such wrappers first.
_MINIGRID_MAP_WRAPPER = WrapperSpec("MiniGridMap", "xlvin.envs.minigrid:MiniGridMap", {})

register("xlvin/Maze-v0", "xlvin.envs.maze:MazeEnv", additional_wrappers=(_TIME_LIMIT_WRAPPER,))
register("xlvin/Terrain-v0", "xlvin.envs.terrain:TerrainEnv", additional_wrappers=(_TIME_LIMIT_WRAPPER,))
register(
    "xlvin/MiniGrid-v0",
    "xlvin.envs.minigrid:make_minigrid",
    additional_wrappers=(_MINIGRID_MAP_WRAPPER, _TIME_LIMIT_WRAPPER),
)
