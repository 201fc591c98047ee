"""The inner loop of a tabular learner in CUDA C, as an upper bound on a GPU's training rate.

    python -m baselines.cuda_loop

One thread simulates a rollout with its own policy, and trains its own critic of the mean and the
variance. There is no actor. It needs CuPy, and prints JSON.
"""

import itertools
import json

import numpy as np

STATE_COUNT = 64
CHOICE_COUNT = 4
"""The number of actions, and of outcomes of each."""
STEP_COUNT = 1024
THREADS_PER_BLOCK = 64
SOURCE = r"""
__device__ unsigned next_word(unsigned long long &stream) {  // PCG's XSH-RR generator.
  stream = stream * 6364136223846793005ULL + 1442695040888963407ULL;
  unsigned shifted = ((stream >> 18) ^ stream) >> 27;
  return __funnelshift_r(shifted, shifted, stream >> 59);
}

__device__ int count_below(uint4 thresholds, unsigned word) {
  return (thresholds.x < word) + (thresholds.y < word) + (thresholds.z < word);
}

extern "C" __global__ void train_critics(
    const uint4 *__restrict__ policies, const uint4 *__restrict__ outcome_thresholds,
    const int *__restrict__ next_states, const float *__restrict__ rewards, float2 *critics) {
  const size_t rollout = blockIdx.x * blockDim.x + threadIdx.x;
  const uint4 *policy = policies + rollout * STATE_COUNT;
  float2 *stored_critic = critics + rollout * STATE_COUNT;
#if USES_SHARED_MEMORY
  __shared__ float2 block_critics[STATE_COUNT][THREADS_PER_BLOCK];
#define CRITIC(state) block_critics[state][threadIdx.x]
  for (int state = 0; state < STATE_COUNT; ++state) CRITIC(state) = stored_critic[state];
#else
#define CRITIC(state) stored_critic[state]
#endif
  unsigned long long stream = rollout;
  int state = 0;
  for (int step = 0; step < STEP_COUNT; ++step) {
    int pair = 4 * state + count_below(policy[state], next_word(stream));
    int outcome = 4 * pair + count_below(outcome_thresholds[pair], next_word(stream));
    int next_state = next_states[outcome];
    float2 current = CRITIC(state), next = CRITIC(next_state);
    float error = rewards[outcome] + 0.9f * next.x - current.x;
    float variance_error = error * error + 0.81f * next.y - current.y;
    CRITIC(state) = make_float2(current.x + 0.1f * error, current.y + 0.1f * variance_error);
    state = next_state;
  }
#if USES_SHARED_MEMORY
  for (int state = 0; state < STATE_COUNT; ++state) stored_critic[state] = CRITIC(state);
#endif
}
"""


def list_compiler_options(uses_shared_memory):
    """Return the definitions of the macros in `SOURCE`."""
    macros = {
        "STATE_COUNT": STATE_COUNT,
        "STEP_COUNT": STEP_COUNT,
        "THREADS_PER_BLOCK": THREADS_PER_BLOCK,
        "USES_SHARED_MEMORY": int(uses_shared_memory),
    }
    return tuple(f"-D{name}={value}" for name, value in macros.items())


def measure_rate(rollout_count, uses_shared_memory):
    """Return the transitions per second of the fastest of five launches."""
    import cupy
    from cupyx.profiler import benchmark

    rng = np.random.default_rng(0)

    def sample_thresholds(row_count):
        return np.sort(rng.integers(2**32, size=(row_count, CHOICE_COUNT), dtype=np.uint32))

    outcome_count = STATE_COUNT * CHOICE_COUNT**2
    arrays = (
        sample_thresholds(rollout_count * STATE_COUNT),
        sample_thresholds(STATE_COUNT * CHOICE_COUNT),
        rng.integers(STATE_COUNT, size=outcome_count, dtype=np.int32),
        rng.standard_normal(outcome_count, np.float32),
        np.zeros((rollout_count, STATE_COUNT, 2), np.float32),
    )
    kernel = cupy.RawKernel(SOURCE, "train_critics", list_compiler_options(uses_shared_memory))
    grid = (rollout_count // THREADS_PER_BLOCK,)
    arguments = grid, (THREADS_PER_BLOCK,), tuple(map(cupy.asarray, arrays))
    timing = benchmark(kernel, arguments, n_repeat=5, n_warmup=1)
    return rollout_count * STEP_COUNT / timing.gpu_times.min()


def main():
    rows = [
        {"rollouts": count, "shared_memory": is_shared, "rate": measure_rate(count, is_shared)}
        for count, is_shared in itertools.product((2**14, 2**16), (False, True))
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
