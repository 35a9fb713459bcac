"""The networks that a search queries: the world model, the critic and the action proposals."""
