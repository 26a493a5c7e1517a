"""The editor of format 1. It is kept so that saved scenarios replay to the same pixels."""
