"""What is particular to the hook under DeepSpeed: skips, refusals, failures."""

import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from scale_bema import BEMAConfig, attach
from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError, UnsupportedError, UsageError
from scale_bema.parallel.ranks import StoreBarrier
from tests import oracle
from tests.contract.suite import (
    CONFIG,
    SETTINGS,
    arrays,
    assert_close,
    assert_same,
    exported,
    train,
)
from tests.engines.deepspeed.launch import job, on_ranks

pytestmark = pytest.mark.slow


def skips_overflows():
    from scale_bema.engines.deepspeed import release

    bf16 = [(3, "bf16")] if release() >= (0, 20) else []  # older releases apply its overflow
    for stage, precision in ((0, "fp16"), (2, "fp16"), (3, "fp16"), *bf16):
        run = job("EngineJob", stage, precision)
        bema = run.attach(CONFIG)
        trajectory = train(run, range(2))
        run.step(2, factor=float("inf") if dist.get_rank() == 1 else 1.0)
        assert (bema.step, run.engine.global_steps) == (2, 3)
        trajectory += train(run, range(3, 6))[1:]
        with bema.swapped():
            assert_close(arrays(run.working()), oracle.average(trajectory, **SETTINGS), run.dtype)


def test_an_overflow_skip_is_not_a_step():
    on_ranks(2, skips_overflows)


def saves_to_separate_disks(folder):
    atomic.VISIBILITY_SECONDS = 0.2
    (folder / str(dist.get_rank())).mkdir()
    os.chdir(folder / str(dist.get_rank()))
    run = job("EngineJob", 3)
    bema = run.attach(CONFIG)
    train(run, range(3))
    with pytest.raises(CheckpointError, match="do not share a file system"):
        bema.save("state")
    bema.export("export")  # needs no shared folder


def test_ranks_without_a_shared_folder_write_no_partial_state(tmp_path):
    on_ranks(2, saves_to_separate_disks, tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] == ["export"]
    assert exported(tmp_path / "0/export").keys() >= {"frozen.weight", "shift", "embed.weight"}


def survives_awkward_swaps(stage):
    expected = train(job("EngineJob", stage, "bf16"), range(5))[-1]
    run = job("EngineJob", stage, "bf16")
    bema = run.attach(CONFIG)
    train(run, range(3))

    def fail(module, args):
        raise KeyError

    hook = run.engine.module.gate.register_forward_pre_hook(fail)
    with pytest.raises(KeyError), bema.swapped():  # in the middle of a forward pass
        run.evaluate()
    hook.remove()
    assert run.engine.module.training
    for micro in range(2):  # and between the micro-batches of one step
        run.engine.backward(run.loss(run.tokens(3, micro)))
        run.engine.step()
        with bema.swapped():
            run.evaluate()
    assert_same(train(run, [4])[-1], expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_swap_leaves_no_trace_at_awkward_moments(stage):
    on_ranks(2, survives_awkward_swaps, stage)


def fails_alone_in_a_swap():
    StoreBarrier.timeout = 0.3
    run = job("EngineJob", 2)
    bema = run.attach(CONFIG)
    train(run, range(3))
    if dist.get_rank() == 0:
        with pytest.raises(KeyError), bema.swapped():
            raise KeyError
        with pytest.raises(UsageError, match="other ranks stayed in it"):
            run.step(3)
        dist.barrier()
    else:
        swap = bema.swapped()
        swap.__enter__()
        dist.barrier()  # stands for an evaluation's collective, which rank 0 never joined
        fails_alone_in_a_swap.unfinished = swap


def test_an_error_on_one_rank_gets_out_of_a_swap():
    on_ranks(2, fails_alone_in_a_swap)


def stays_accurate():
    run = job("OneLayerJob", 1, "bf16", lr=1e-5, accumulation=1)
    bema = run.attach(BEMAConfig(update_freq=1))
    (master,) = run.engine.optimizer.single_partition_of_fp32_groups
    trajectory = [{"weight": master.detach().double().numpy()}]
    for index in range(3000):
        run.step(index)
        trajectory.append({"weight": master.detach().double().numpy()})
    bema.save("state")
    return trajectory


def test_3000_bf16_updates_stay_accurate(tmp_path):
    from safetensors.numpy import load_file

    (trajectory,) = on_ranks(1, inside, tmp_path, stays_accurate)
    ema = load_file(tmp_path / "state/rank-00000.safetensors")["ema/weight@0,0"].ravel()
    expected = oracle.average(trajectory, "ema", update_freq=1)["weight"]
    moved = np.linalg.norm(trajectory[-1]["weight"] - trajectory[0]["weight"])
    assert moved > 0.01
    assert np.linalg.norm(ema - expected) < 1e-4 * moved


def inside(folder, function):
    os.chdir(folder)
    return function()


def exports_a_pretrained_model(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.train.runs import small_model

    if dist.get_rank() == 0:
        small_model(folder / "source")
    dist.barrier()
    run = job("PretrainedJob", folder / "source", 3, "bf16")
    bema = run.attach(CONFIG)
    trajectory = train(run, range(3))
    bema.export(folder / "bema", max_file_bytes=4000)

    model = AutoModelForCausalLM.from_pretrained(folder / "bema")
    assert len(list((folder / "bema").glob("*.safetensors"))) > 2
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.max_new_tokens == 17
    assert AutoTokenizer.from_pretrained(folder / "bema").encode("ab")
    expected = oracle.average(trajectory, **SETTINGS)
    assert_close(arrays(dict(model.named_parameters())), expected, torch.bfloat16)


def test_an_export_is_a_whole_hugging_face_folder(tmp_path):
    on_ranks(2, exports_a_pretrained_model, tmp_path)


def refuses_by_name():
    import deepspeed

    run = job("EngineJob", 3)
    run.engine.zenflow = True  # really running it needs DeepSpeed's compiled optimizers
    with pytest.raises(UnsupportedError, match="ZenFlow"):
        attach(run.engine)

    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 1})
    with pytest.raises(UnsupportedError, match="has no optimizer"):
        attach(engine)

    run = job("EngineJob", 0)
    with pytest.raises(InputError, match="no option 'shard_state'"):
        attach(run.engine, shard_state=True)
    before = set(vars(run.engine))
    run.attach(CONFIG).detach()
    assert set(vars(run.engine)) == before


def test_what_cannot_be_mapped_is_refused_by_name():
    on_ranks(1, refuses_by_name)


def checks_its_surroundings():
    import deepspeed

    run = job("EngineJob", 0)
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(UnsupportedError, match="`process_group` of 1"):
        attach(run.engine, process_group=alone)
    everyone = dist.new_group()
    with warnings.catch_warnings(action="error"):
        attach(run.engine, process_group=everyone).detach()

    for deepspeed.__version__ in ("0.17.6", "0.21.0+abc123"):
        with pytest.raises(UnsupportedError, match=r"DeepSpeed 0.18 to 0.20, and this is"):
            attach(run.engine)
    for deepspeed.__version__ in ("0.18.0", "0.20.11+abc123"):
        attach(run.engine).detach()


def test_a_smaller_process_group_and_an_untested_release_are_refused():
    on_ranks(2, checks_its_surroundings)
