"""What ps 0 does for a job beside answering calls: settings, checkpoints, evaluation and results."""
