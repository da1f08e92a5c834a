# Changes to plans/ that the static gate would fail, and that were accepted. See docs/gating.md.
