"""python -m recognition.train: train.py without a checkout."""

from recognition.jobs.command import main

if __name__ == "__main__":
    raise SystemExit(main())
