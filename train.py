"""torchrun --standalone --nproc-per-node=N train.py [overrides]"""

# Hydra's tab completion serves only a script whose text holds "@hydra.main", as this line does.

import sys

from recognition.train import main

if __name__ == "__main__":
    sys.exit(main())
