"""The training of `clone`: a survey of the directions that matter, and then probes along them."""
