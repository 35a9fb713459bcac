"""One set of defaults on continuous-control, industrial and held-out tasks, beside SAC and CrossQ."""
