"""Natural changes to what an agent sees: light, sensor, mounting, timing and the scene."""
