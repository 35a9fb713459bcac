"""ActionCodec, observations, rewards and the replay buffer."""
