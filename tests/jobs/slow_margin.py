import os
import time

from recognition import ArcFace


class SlowArcFace(ArcFace):
    """Gives a test the time to kill a run between two of its checkpoints."""

    def forward(self, cosines, norms=None):
        time.sleep(float(os.environ.get("SECONDS_A_STEP", "0")))
        return super().forward(cosines, norms)
