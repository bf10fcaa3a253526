import os

from hypothesis import settings

os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

# Tests start more ranks than a machine has GPUs. `make gpu` runs those that need one.
if not os.environ.get("SCALE_BEMA_TEST_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
