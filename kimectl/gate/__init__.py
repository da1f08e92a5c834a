"""Statistics and verdicts, as pure functions of samples and plans."""
