"""Running the network a token at a time, on what it has kept of the tokens before."""
