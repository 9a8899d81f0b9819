"""Benchmarks, each run as `python -m benchmarks.NAME` with NEARVOTE_DATA naming the folder of data sets."""
