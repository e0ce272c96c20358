"""ASTPrompter: train a tester to find the natural prompts on which a model fails a check."""
