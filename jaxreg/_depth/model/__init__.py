"""Gates for a model that was written without them."""
