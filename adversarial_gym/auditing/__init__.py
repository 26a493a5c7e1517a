"""The audit: which jobs to run, the workers that run them, the verdict and the report."""
