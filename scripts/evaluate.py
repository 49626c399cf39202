"""`recognition evaluate` as a script, which torchrun can start.

python scripts/evaluate.py runs/mine data/lfw.bin data/IJBC
"""

import sys

from recognition.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
