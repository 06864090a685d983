"""One generalised linear model, which serves regression and classification."""
