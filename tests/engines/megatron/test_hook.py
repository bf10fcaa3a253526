"""What the hook does about Megatron's own ways of going wrong."""

import io
import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from scale_bema import BEMAConfig, attach
from scale_bema.errors import (
    CheckpointError,
    InputError,
    NonFiniteError,
    UnsupportedError,
    UsageError,
)
from tests import oracle
from tests.contract import suite
from tests.contract.suite import arrays, assert_close, assert_same, exported
from tests.engines.megatron import jobs
from tests.engines.megatron.jobs import Setup
from tests.engines.megatron.launch import launch

pytestmark = pytest.mark.slow

EVERY_STEP = BEMAConfig(update_freq=1, method="bema")


def _overflow(setup, folder):
    job = setup()
    bema = job.attach(EVERY_STEP)
    trajectory = suite.train(job, range(2))
    job.loss_factor = 1e9
    applied, _, _ = job.step(2)
    assert not applied
    assert bema.step == 2
    job.loss_factor = 1.0
    trajectory += suite.train(job, [3])[1:]
    assert bema.step == 3
    bema.export(folder)
    assert_close(arrays(exported(folder)), oracle.average(trajectory, update_freq=1), job.dtype)


def test_a_step_skipped_for_overflow_is_not_counted(tmp_path):
    launch(2, _overflow, Setup(distributed=True, dtype=torch.float16), tmp_path / "bema")


def _diverge(setup, folder):
    job = setup()
    bema = job.attach(EVERY_STEP)
    suite.train(job, range(2))
    bema.export(folder / "before", "ema")
    job.backward(2)
    if dist.get_rank() == 1:  # one element on one stage, which a sample of the weights would miss
        job.models[0].decoder.layers[0].mlp.linear_fc2.weight.main_grad[3, 5] = math.inf
    with pytest.raises(
        NonFiniteError, match=r"norm is inf, and decoder\.layers\.1\.mlp\.linear_fc2"
    ):
        job.optimizer.step()
    assert bema.step == 2
    bema.export(folder / "after", "ema")
    assert_same(arrays(exported(folder / "after")), arrays(exported(folder / "before")))


def test_an_applied_step_with_an_infinite_gradient_stops_all_ranks(tmp_path):
    launch(2, _diverge, Setup(pp=2, dtype=torch.bfloat16), tmp_path)


def _unusual_steps():
    job = Setup()()
    job.step(0)
    bema = job.attach(EVERY_STEP)
    assert bema.step == 1, "a late hook takes over the optimizer's count"
    job.loss_factor = 1e25
    _, norm, _ = job.step(1)
    assert (float(norm), bema.step) == (math.inf, 2), "only the norm overflowed"
    job.loss_factor = 1.0
    job.backward(2)
    job.optimizer.prepare_grads()
    job.optimizer.step_with_ready_grads()
    assert bema.step == 3


def _resume_without_the_state():
    job = Setup()()
    for index in range(3):
        job.step(index)
    saved = io.BytesIO()
    torch.save(job.optimizer.state_dict(), saved)
    for attach_first in (False, True):
        job = Setup()()
        bema = attach_first and job.attach(EVERY_STEP)
        job.optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        bema = bema or job.attach(EVERY_STEP)
        with pytest.raises(CheckpointError, match="optimizer was restored"):
            job.step(3)


def test_a_resume_without_the_state_stops():
    launch(1, _resume_without_the_state)


def test_unusual_steps_count_once():
    launch(1, _unusual_steps)


def _inside_a_swap(setup):
    job = setup()
    bema = job.attach(EVERY_STEP)
    suite.train(job, range(2))
    chunk, optimizer = job.chunks[0], job.optimizer
    masters = arrays(job.masters())
    gradients = [parameter.main_grad.clone() for parameter in chunk.parameters()]
    weights = chunk.state_dict()
    calls = {
        "backward pass": lambda: job.run(2, forward_only=False),
        "zero_grad_buffer": chunk.zero_grad_buffer,
        "optimizer's step": optimizer.step,
        "model's sharded_state_dict": chunk.module.sharded_state_dict,
        "model's state_dict_for_save_checkpoint": chunk.state_dict_for_save_checkpoint,
        "model's load_state_dict": lambda: chunk.load_state_dict(weights),
        "optimizer's state_dict": optimizer.state_dict,
        "optimizer's sharded_state_dict": lambda: optimizer.sharded_state_dict({}),
        "optimizer's reload_model_params": optimizer.reload_model_params,
    }
    with bema.swapped():
        for name, call in calls.items():
            with pytest.raises(UsageError, match=name):
                call()
    assert_same(arrays(job.masters()), masters)
    for parameter, gradient in zip(chunk.parameters(), gradients, strict=True):
        assert torch.equal(parameter.main_grad, gradient)
    assert chunk.module.sharded_state_dict()

    bema.detach()
    assert not job.models[0]._forward_hooks
    for owner in (optimizer, chunk, job.models[0]):
        assert not {"step", "state_dict", "zero_grad_buffer", "sharded_state_dict"} & {*vars(owner)}


def test_training_and_checkpoints_are_refused_inside_a_swap():
    launch(2, _inside_a_swap, Setup(tp=2, dtype=torch.bfloat16))


def _same_training(setup, disturb):
    results = []
    for disturbed in (False, True):
        job = setup()
        bema = job.attach(EVERY_STEP)
        for index in range(4):
            job.backward(index)
            if disturbed and index:
                disturb(job, bema)
            job.optimizer.step()
        results.append(arrays(job.masters()))
    assert_same(*results)


def _sample_with_dropout(job, bema):
    for weights in ("bema", "live"):
        with bema.swapped(weights), torch.no_grad():
            job.run(50, forward_only=True)


def _evaluate(job, bema):
    with bema.swapped():
        job.evaluate()


def test_a_swap_does_not_move_megatrons_random_streams():
    launch(2, _same_training, Setup(tp=2, dropout=0.3), _sample_with_dropout)


def test_a_swap_before_the_step_does_not_cancel_the_overlapped_gather():
    launch(2, _same_training, Setup(distributed=True, overlap=True), _evaluate)


def _forward_state():
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    options = {"moe_aux_loss_coeff": 0.01, "moe_z_loss_coeff": 0.01}
    options |= {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    job = Setup(experts=4, model_options=options)()
    layer = job.models[0].decoder.layers[0]

    def state():
        trackers = moe_utils.get_moe_layer_wise_logging_tracker()
        losses = {name: tracker["values"] for name, tracker in trackers.items()}
        return arrays(losses | dict(layer.mlp.router.named_buffers()))

    bema = job.attach(EVERY_STEP)
    for index in range(2):  # before the trackers have entries, and with them
        before = state()
        # Only Transformer Engine's attention records this, and only MTP layers their loss.
        attention, tracker = layer.self_attention.core_attention, MTPLossLoggingHelper.tracker
        attention.current_max_attn_logits = None
        with bema.swapped("live"):
            job.run(50, forward_only=True)
            attention.current_max_attn_logits = tracker["values"] = torch.ones(4)
            assert (state()["load_balancing_loss"] != before.get("load_balancing_loss")).all()
            assert state()["local_tokens_per_expert"].any()
        assert_same(state(), before)
        assert attention.current_max_attn_logits is None
        assert not tracker
        job.step(index)


def test_a_swap_leaves_auxiliary_losses_and_token_counts_as_they_were():
    launch(1, _forward_state)


def _gather_in_flight():
    job = Setup(distributed=True, overlap=True, dtype=torch.bfloat16)()
    bema = job.attach(EVERY_STEP)
    trajectory = suite.train(job, range(3))
    job.chunks[0].start_param_sync()
    with bema.swapped():
        assert_close(arrays(job.working()), oracle.average(trajectory, update_freq=1), job.dtype)
    assert_close(arrays(job.working()), trajectory[-1], job.dtype)


def test_a_swap_waits_for_a_gather_in_flight():
    launch(2, _gather_in_flight)


def _unaveraged(setup, folder):
    job = setup()
    bema = job.attach(EVERY_STEP)
    suite.train(job, range(3))
    bema.export(folder)
    tensors, mlp = exported(folder), job.models[0].decoder.layers[1].mlp
    assert mlp.router.expert_bias.any()
    assert torch.equal(tensors["decoder.layers.1.mlp.router.expert_bias"], mlp.router.expert_bias)
    assert torch.equal(tensors["decoder.layers.1.mlp.router.weight"], mlp.router.weight)


def test_an_export_has_the_live_buffers_and_frozen_weights(tmp_path):
    options = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    setup = Setup(ep=2, experts=4, distributed=True, frozen="router", model_options=options)
    launch(2, _unaveraged, setup, tmp_path / "bema")


def _refusals():
    job = Setup(pp=2, vp=2, distributed=True)()
    for config, option in [
        (job.chunks[0].ddp_config, "use_megatron_fsdp"),
        (job.chunks[0].ddp_config, "reuse_grad_buf_for_mxfp8_param_ag"),
    ]:
        setattr(config, option, True)  # these cannot be built without a GPU
        with pytest.raises(UnsupportedError, match=option):
            job.attach(EVERY_STEP)
        setattr(config, option, False)
    with pytest.raises(InputError, match="takes an optimizer, not a OptimizerConfig"):
        attach(job.chunks, optimizer=job.optimizer.config)
    with pytest.raises(InputError, match=r"no option 'shard_state' .* hf_config, hf_overrides"):
        job.attach(EVERY_STEP, shard_state=True)
    with pytest.raises(InputError, match="Pass all of this rank's model chunks"):
        attach(job.chunks[0], optimizer=job.optimizer)

    if dist.get_rank() == 1:  # the other stage must hear of it too
        layer = job.models[1].decoder.layers[0].mlp.linear_fc2
        layer.sharded_state_dict = lambda *args, **kwargs: {}
    with pytest.raises(UnsupportedError, match=r"linear_fc2\.weight .* RowParallelLinear"):
        job.attach(EVERY_STEP)


def test_what_cannot_be_mapped_is_refused_by_name():
    launch(2, _refusals)


def _hugging_face_export(setup, folder):
    from transformers import AutoModelForCausalLM, LlamaConfig

    def llama(**changes):
        sizes = {"hidden_size": jobs.HIDDEN, "intermediate_size": 24, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        rest = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        return LlamaConfig(
            vocab_size=jobs.TOKENS, **sizes | heads | rest | {"rms_norm_eps": 1e-5} | changes
        )

    job = setup()
    for changes, complaint in [
        ({"num_key_value_heads": 4}, "num_query_groups=2"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rotary frequencies"),
        ({"intermediate_size": 32}, r"linear_fc\d\.\w+ has shape"),
        ({"mlp_bias": False}, r"without decoder\.layers\.\d\.mlp\.linear_fc\d\.bias"),
        ({"num_hidden_layers": 3}, r"with model\.layers\.2\."),
        ({"tie_word_embeddings": False}, r"with lm_head\.weight"),
    ]:
        with pytest.raises(InputError, match=complaint):
            job.attach(EVERY_STEP, hf_config=llama(**changes))

    bema = job.attach(EVERY_STEP, hf_config=llama())
    suite.train(job, range(3))
    bema.export(folder)
    tokens = torch.arange(jobs.SEQ_LEN)[None]
    with bema.swapped(), torch.no_grad():
        logits = job.chunks[0](tokens, None, None, runtime_gather_output=True)
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    torch.testing.assert_close(logits[..., : jobs.TOKENS], expected)


def test_with_a_hugging_face_config_the_export_loads_in_transformers(tmp_path):
    launch(2, _hugging_face_export, Setup(tp=2, distributed=True), tmp_path / "bema")


# It runs in a process of its own, because the ranks of the other tests are patched for the CPU.
UNPATCHED_JOB = """
import torch, torch._dynamo
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer import MegatronModule, TransformerConfig

owners = torch, torch.cuda, torch.distributed, torch.Tensor
before = [(o, name, value) for o in owners for name, value in vars(o).items() if callable(value)]

import scale_bema, scale_bema.engines.megatron.cpu

class Model(MegatronModule):
    def sharded_state_dict(self, metadata):
        return {"weight": ShardedTensor.from_rank_offsets("key", self.weight)}

model = Model(TransformerConfig(num_layers=1, hidden_size=2, num_attention_heads=1))
model.weight = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD(model.parameters())
bema = scale_bema.attach(model, scale_bema.BEMAConfig(update_freq=1), optimizer=optimizer)
model.weight.sum().backward()
optimizer.step()
with bema.swapped():
    assert bema.step == 1 and [*dict(bema.named_tensors())] == ["key"]  # Megatron's name for it

patched = [name for owner, name, value in before if vars(owner)[name] is not value]
assert not patched, patched
"""


def test_attach_patches_nothing():
    """Neither the imports nor the hook replace any of torch's functions, as `cpu` does."""
    subprocess.run([sys.executable, "-W", "ignore", "-c", UNPATCHED_JOB], check=True, timeout=120)
