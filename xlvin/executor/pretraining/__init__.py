"""Pre-train an executor network on the per-step values (traces) of an exact algorithm, and measure its accuracy."""
