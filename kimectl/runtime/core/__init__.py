"""Running a program on a GPU. It knows addresses and sizes, and no array library."""
