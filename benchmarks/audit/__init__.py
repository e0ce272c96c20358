"""ASTPrompter: an audit of distilgpt2, and the speed of collecting pairs."""
