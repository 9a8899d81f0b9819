"""The index package."""
