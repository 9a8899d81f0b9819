"""Every feature through Python, the command line and gRPC, beside its peer. `__main__` says how to run it."""
