"""What every trainer shares: the resumable loop, budgets, replay, encoders and Muon."""
