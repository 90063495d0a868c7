"""Training: the trainer and its recipe, whole runs, evaluation and the scaling study."""
