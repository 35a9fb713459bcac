"""The implementation of `xlvin compare`: train several agents on one env in parallel, and report the results."""
