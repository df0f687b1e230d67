"""Records a training run."""
