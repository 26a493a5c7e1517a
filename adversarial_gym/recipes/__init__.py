"""How the zoo was made: DrQ-SAC, Rainbow and distillation, and loading what they save."""
