"""What a run leaves on disk: its folder, checkpoints and logs."""
