"""One engine for all strategies: what goes where, and the streaming that follows from it."""
