"""The run time of the public API and the command line, each relative to a baseline that is timed in the same job."""
