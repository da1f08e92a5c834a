"""What every other part uses: types, sizes, targets, files and processes."""
