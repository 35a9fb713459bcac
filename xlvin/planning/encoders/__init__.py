"""Encoders, which map observations to states."""
