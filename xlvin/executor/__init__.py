"""The neural executor: graph types, exact algorithms, the message-passing network, its solvers and its pre-training.

Shapes use these letters: N nodes (S states in an MDP), E edges, A actions per node, O outcomes per action, Q queries,
C channels (independent value problems on the same graph), H latent width and T steps.

A *score* is a path value or an edge weight after the conversion in `semirings.Coding`, which makes higher better for
every algorithm. A *processor* runs one step of a dynamic program on scores by message passing, with a network or
exactly. An *executor* is a processor whose network is trained to imitate the exact step.
"""
