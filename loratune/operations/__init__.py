"""What a tuner's methods do in the user's process, and on which weights."""
