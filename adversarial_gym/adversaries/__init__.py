"""Training the attacks that learn. The networks that they end with are in `attacks`."""
