"""Runnable examples, which the test suite also executes."""
