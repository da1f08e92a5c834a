"""Running a program on a GPU. It takes a plan's data, addresses and handles, and knows no array library."""
