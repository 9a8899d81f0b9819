"""Fuzzers, which run outside CI."""
