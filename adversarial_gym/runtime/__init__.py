"""Plumbing that knows nothing of attacks: errors, argument checks, stored files, seeds, devices,
progress, other processes and HTML pages."""
