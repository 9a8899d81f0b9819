"""The v1 package."""
