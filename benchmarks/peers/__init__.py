"""One runner script for each compared library, with that library's usual speed optimizations."""
