"""python -m recognition.launch: torchrun for schedulers."""

from recognition.jobs.launcher import main

if __name__ == "__main__":
    raise SystemExit(main())
