"""Language models: contexts, sampling and chat."""
