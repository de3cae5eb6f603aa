"""Plans, keys, the store and resuming. It wraps the idea files and the plain functions."""
