"""From tasks to a plan: choosing each one's kernel, lock files, and the arena."""
