"""The name of everything in a run's folder.

It is below all other modules because the metric logger and the exporter, which also work without
the trainer, write some of these.
"""

# Model folders, and the record inside each.
LIVE_MODEL, BEMA_MODEL, MERGED_MODEL = MODELS = ("model", "bema", "merged")
EXPORT_RECORD = "scale_bema.json"

CONFIG = "config.yaml"
STOPPED = "stopped"
LOCK = ".lock"
CODE = "code"
PROFILES = "profiles"

METRICS = "metrics.jsonl"
ATTEMPTS = "attempts.jsonl"
ABANDONED = "abandoned"
INCOMING = "incoming"
TENSORBOARD = "tensorboard"

# The trainer's checkpoints, and the folders in each.
CHECKPOINTS = "checkpoints"
STEP_PREFIX = "step-"
DAMAGED = "damaged"
TRAINER_STATE, AVERAGE_STATE, MODEL_FILES = "state", "bema", "model_files"

# What the callbacks add to another library's output folder and to its checkpoints.
CALLBACK_STATE, CALLBACK_REFERENCE = "bema_state", "bema_reference"
LIVE_WEIGHTS = "bema_live"
PRETRAIN_PLAN = "bema_run.json"

# What earlier releases wrote beside bema/.
TUNED_MODEL, POWER_MODEL, BEST_MODEL = EARLIER_MODELS = ("tuned", "power", "bema_best")
TUNING = "tuning.json"
