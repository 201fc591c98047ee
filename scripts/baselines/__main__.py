"""Times one training baseline.

    python -m baselines MODULE JOB RESULT

JOB is a pickled `TrainingJob`. RESULT is the .npz file that receives the parameters and the times.
"""

import importlib
import pickle
import sys
import time
from pathlib import Path

import numpy as np


def main(module_name, job_path, result_path):
    baseline = importlib.import_module(f"baselines.{module_name}")
    job = pickle.loads(Path(job_path).read_bytes())
    start_time = time.perf_counter()
    train = baseline.compile_training(job)
    compiled_time = time.perf_counter()
    params = train()
    np.savez(
        result_path,
        params=params,
        compile_seconds=compiled_time - start_time,
        train_seconds=time.perf_counter() - compiled_time,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
