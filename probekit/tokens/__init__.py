"""A batch of token rows, the positions in it, and the sites whose axes line up with it."""
