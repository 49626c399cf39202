"""Speed and memory, as ratios within one run: python -m recognition.benchmark --help"""
