"""What is timed. Only worker processes import these modules, and each needs one framework."""
