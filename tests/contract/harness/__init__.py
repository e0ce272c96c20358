"""What the contract tests share: the enrolled methods, their oracles, and ways to run a case anywhere."""
