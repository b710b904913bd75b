"""`make hardware`: every check that needs a GPU, an Intel CPU or AVX-512."""
