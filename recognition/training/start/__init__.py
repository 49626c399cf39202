"""What a run takes from trained models: its backbone, its centres and its teacher."""
