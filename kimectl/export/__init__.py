"""Writing a plan out as a C project: the sources in `c/`, and the plan as their tables."""
