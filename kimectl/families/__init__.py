"""Ways to compute an op on a target: candidates, cost model, source and launch job."""
