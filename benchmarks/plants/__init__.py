"""The suite for real systems: logs, masks, constraints, histories and goals."""
