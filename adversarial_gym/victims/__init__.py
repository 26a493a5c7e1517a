"""The agent under attack: `Victim`, how it is called and counted, and adapters to it."""
