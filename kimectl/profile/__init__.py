"""Dividing a call's time among its launches."""
