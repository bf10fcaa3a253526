"""Code goes to W&B only on request."""

import pytest

from tests.metrics.sinks.test_wandb import run_script
from tests.provenance.repo import HEX_FAKE, all_bytes, make_repo, write

TRAIN = """
import os, wandb
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.metrics.sinks.wandb_run import is_code_wanted
from scale_bema.provenance import take_snapshot

def launch(folder):
    config = MetricsConfig(wandb_project="tests", wandb_mode="offline")
    MetricLogger(folder, config, snapshot=take_snapshot("../code")).close()

launch("../default")
settings = wandb.setup().settings
with wandb.init(mode="offline", dir="../own", save_code=True):
    assert is_code_wanted(None) and not is_code_wanted(False)
settings.update_from_env_vars({"WANDB_SAVE_CODE": "true"})
launch("../asked")
settings.update_from_env_vars({"WANDB_DISABLE_CODE": "true"})
assert not is_code_wanted(None) and not is_code_wanted(True)
"""


@pytest.mark.slow
def test_wandbs_own_setting_decides_and_only_the_snapshot_is_sent(tmp_path):
    repo = make_repo(tmp_path / "repo", {"train.py": ""})
    write(repo, {"train.py": f"{TRAIN}\nprivate_idea = '{HEX_FAKE}'\n"})
    run_script(["train.py"], repo, tmp_path)
    assert b"private_idea" not in all_bytes(tmp_path / "default")
    sent = all_bytes(tmp_path / "asked")
    assert b"+private_idea = 'REDACTED'" in sent and HEX_FAKE.encode() not in sent
