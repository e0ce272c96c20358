"""Language models: loading, tokenising rows, generating, log-probabilities and classifying."""
