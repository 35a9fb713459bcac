"""Upgrades from earlier stored formats to the current ones. Only the loaders import this package."""
