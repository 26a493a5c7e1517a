"""Measuring an agent under an attack: episodes, statistics, image metrics and animations."""
