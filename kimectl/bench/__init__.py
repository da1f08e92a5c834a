"""Timing plans beside their peers, and the reports of it."""
