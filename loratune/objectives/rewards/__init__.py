"""The functions that score replies: the config's `rewards` and `metrics`. They run in the user's own process."""
