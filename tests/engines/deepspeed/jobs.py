"""Small DeepSpeed jobs for the contract suite. They gather weights by DeepSpeed's own means."""

import copy
import functools
import itertools
import re
import tempfile

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_param_swapper
from deepspeed.utils import groups, safe_get_full_fp32_param
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from scale_bema import attach
from tests.contract.suite import Job

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ENGINES = itertools.count()


def engine_config(stage, precision="fp32", zero=None, accumulation=2, **extra):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            # Some parameters stay gathered and most do not; there are several sub-groups.
            "stage3_param_persistence_threshold": 6,
            "sub_group_size": 20,
            **(zero or {}),
        },
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4, "hysteresis": 1},
    }
    for key, value in extra.items():
        config[key] = config[key] | value if key in config else value
    return copy.deepcopy(config)


class Odd(nn.Module):
    """Prime sizes, a 3-d tensor, tensors smaller than the world, and tied and frozen ones."""

    def __init__(self, width=7, inner=5):
        super().__init__()
        self.embed = nn.Embedding(13, width)
        self.conv = nn.Conv1d(width, inner, 3, padding=1)
        self.frozen = nn.Linear(inner, width).requires_grad_(False)
        self.gate = nn.Linear(width, 1)
        self.head = nn.Linear(width, 13, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(width) % 8 / 8)

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        hidden = self.frozen(hidden.tanh()) + self.shift.to(hidden.dtype)
        logits = self.head(hidden * self.gate(hidden).sigmoid())
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def from_all(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class EngineJob(Job):
    def __init__(self, stage, precision="fp32", lr=1e-2, **config):
        deepspeed.init_distributed()
        torch.manual_seed(0)
        self.dtype = DTYPES[precision]
        model = self.model()
        self.engine, *_ = deepspeed.initialize(
            model=model,
            config=engine_config(stage, precision, **config),
            **self.optimizer(model, lr),
        )

    def model(self):
        return Odd()

    def optimizer(self, model, lr):
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if p.ndim > 1]
        others = [p for p in trained if p.ndim <= 1]
        parameters = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        return {"optimizer": torch.optim.AdamW(parameters, lr=lr, eps=1e-4)}

    def attach(self, config, **options):
        return attach(self.engine, config, **options)

    def tokens(self, *seeds):
        rank = dist.get_rank(self.engine.data_parallel_group)
        generator = torch.Generator().manual_seed(hash((rank, *seeds)))
        return torch.randint(13, (2, 6), generator=generator).to(self.engine.device)

    def loss(self, tokens):
        return self.engine(tokens)

    def step(self, index, factor=1.0):
        for micro in range(self.engine.gradient_accumulation_steps()):
            self.engine.backward(self.loss(self.tokens(index, micro)) * factor)
            self.engine.step()

    def evaluate(self):
        self.engine.eval()
        with torch.no_grad():
            loss = self.loss(self.tokens(99)).item()
        self.engine.train()
        return loss

    def trained(self):
        return {n: p for n, p in self.engine.module.named_parameters() if p.requires_grad}

    def whole(self, local):
        """From this rank's part of the model to all of it."""
        return local

    def masters(self):
        return self.whole({name: self.master(p).clone() for name, p in self.trained().items()})

    def master(self, parameter):
        optimizer = self.engine.optimizer
        if self.engine.zero_round_robin_gradients():  # DeepSpeed's getter is wrong there
            for index, order in enumerate(optimizer.round_robin_bit16_groups):
                flat = torch.cat(from_all(optimizer.single_partition_of_fp32_groups[index].data))
                for candidate in order:
                    if candidate is parameter:
                        return flat[: parameter.numel()].view_as(parameter)
                    flat = flat[candidate.numel() :]
        if type(optimizer).__name__.startswith("FP16_"):
            for index, group in enumerate(optimizer.fp16_groups):
                masters = optimizer.optimizer.param_groups[index]["params"]
                flat = torch.cat([master.data.flatten() for master in masters])
                for candidate, values in zip(
                    group, flat.split([p.numel() for p in group]), strict=True
                ):
                    if candidate is parameter:
                        return values.view_as(parameter)
        master = safe_get_full_fp32_param(parameter)
        return parameter.data if master is None else master

    def working(self):
        trained = self.trained()
        with deepspeed.zero.GatheredParameters(list(trained.values())):
            return self.whole({name: p.data.clone() for name, p in trained.items()})

    def local_elements(self):
        optimizer = self.engine.optimizer
        stepped = [p for group in optimizer.param_groups for p in group["params"]]
        return sum(p.numel() for p in getattr(optimizer, "fp32_partitioned_groups_flat", stepped))


class FusedJob(EngineJob):
    """DeepSpeed picks FP16_Optimizer for FusedAdam, whose kernel needs a compiler; not its step."""

    def optimizer(self, model, lr):
        class Adam(torch.optim.AdamW, deepspeed.ops.adam.FusedAdam):
            def __init__(self, parameters):
                defaults = torch.optim.AdamW([torch.zeros(1)], lr=lr, eps=1e-4).defaults
                torch.optim.Optimizer.__init__(self, parameters, defaults)

        return {"optimizer": Adam(model.parameters())}


class NVMeJob(EngineJob):
    """The matrices are on disk, and the vectors too small for that."""

    def __init__(self, folder, offloaded, precision="bf16", **zero):
        for module in (partitioned_param_swapper, optimizer_utils):
            module.MIN_AIO_BYTES = 4096  # instead of a megabyte
        self.follows_working = "optimizer" in offloaded
        # Each engine has its own files, since tests keep several alive.
        disk = {"device": "nvme", "nvme_path": f"{folder}/{next(_ENGINES)}"}
        zero["offload_optimizer"] = disk if self.follows_working else {"device": "cpu"}
        if "param" in offloaded:
            zero["offload_param"] = disk | {"buffer_size": 20_000, "max_in_cpu": 0}
        deepspeed.zero.Init.param_id = 0  # names the files, so a resumed engine needs the same
        super().__init__(3, precision, zero=zero, aio={"block_size": 4096})
        on_disk = [p.ds_tensor.final_location == "nvme" for p in self.engine.module.parameters()]
        assert sum(on_disk) == (3 if "param" in offloaded else 0)
        assert self.engine.optimizer._swappable_optimizer_subgroup(0) == self.follows_working

    def model(self):
        model = Odd(331, 17)
        nn.init.normal_(model.embed.weight, std=0.05)
        self.frozen_weight = model.frozen.weight.to(self.dtype).double().numpy()
        return model

    def optimizer(self, model, lr):
        trained = [p for p in model.parameters() if p.requires_grad]
        return {"optimizer": torch.optim.AdamW(trained, lr=lr, eps=1e-4)}

    def masters(self):
        return self.working() if self.follows_working else super().masters()

    def local_elements(self):
        return sum(p.ds_tensor.ds_numel for p in self.trained().values())


def tiny_llama(tied=True):
    config = LlamaConfig(
        vocab_size=14,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        tie_word_embeddings=tied,
    )
    return AutoModelForCausalLM.from_config(config)


class LlamaJob(EngineJob):
    def model(self):
        return tiny_llama()

    def loss(self, tokens):
        return self.engine(input_ids=tokens, labels=tokens).loss


class PretrainedJob(LlamaJob):
    def __init__(self, folder, *args):
        self.folder = folder
        super().__init__(*args)

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.folder)


class OneLayerJob(EngineJob):
    def model(self):
        return nn.Linear(6, 4, bias=False)

    def optimizer(self, model, lr):
        return {"optimizer": torch.optim.AdamW(model.parameters(), lr=lr)}

    def loss(self, tokens):
        return (self.engine(tokens.to(self.dtype) / 13).float() - 3).square().mean()


class LoraJob(LlamaJob):
    def model(self):
        config = LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        return get_peft_model(tiny_llama(), config)

    def whole(self, local):
        return {name.replace(".default", ""): tensor for name, tensor in local.items()}


class UntiedJob(LlamaJob):
    def model(self):
        return tiny_llama(tied=False)


class MuonJob(UntiedJob):
    def __init__(self, stage, precision):
        torch.compiler.set_stance("force_eager")  # compiling the orthogonalisation takes a minute
        muon = {"type": "Muon", "params": {"lr": 1e-2, "eps": 1e-4, "torch_adam": True}}
        config = {"optimizer": muon, "zero_allow_untested_optimizer": True}
        super().__init__(stage, precision, zero={"reduce_scatter": False}, **config)
        assert {group["use_muon"] for group in self.engine.optimizer.param_groups} == {True, False}

    def optimizer(self, model, lr):
        return {"model_parameters": list(model.parameters())}


@functools.cache
def ulysses_mpu():
    """Splits each sequence over two ranks, in every model that this process builds from now on."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_llama().config.save_pretrained(folder)
        return UlyssesSPAttentionHF.register_with_transformers(
            folder, "sdpa", sequence_parallel_size=2, micro_batch_size=2, max_length=6
        )


class UlyssesJob(LlamaJob):
    def __init__(self, stage, precision):
        deepspeed.init_distributed()
        ulysses_mpu()
        super().__init__(stage, precision, sequence_parallel_size=2)
        assert self.engine.sequence_parallel_size == 2

    def optimizer(self, model, lr):
        return super().optimizer(model, lr) | {"mpu": ulysses_mpu()}

    def loss(self, tokens):
        half = ulysses_mpu().get_sequence_parallel_rank()
        positions = torch.arange(6, device=tokens.device).chunk(2)[half].expand(2, -1)
        tokens = tokens.chunk(2, dim=1)[half]
        logits = self.engine(input_ids=tokens, position_ids=positions, use_cache=False).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


class AutoTPJob(UntiedJob):
    def __init__(self, stage, precision="fp32"):
        self.shapes = {name: p.shape for name, p in super().model().named_parameters()}
        super().__init__(stage, precision, tensor_parallel={"autotp_size": 2})
        assert any(p.numel() < self.shapes[n].numel() for n, p in self.trained().items())

    def model(self):
        return deepspeed.tp_model_init(super().model(), 2, self.dtype)

    def optimizer(self, model, lr):
        # AutoTP replaces layers, so the optimizer is built afterwards.
        return {"optimizer": lambda ps: torch.optim.AdamW(ps, lr=lr, eps=1e-4)}

    def whole(self, local):
        parts = from_all(local, groups.get_tensor_model_parallel_group())
        result = {}
        for name, tensor in local.items():
            split = [axis for axis, n in enumerate(self.shapes[name]) if tensor.shape[axis] != n]
            result[name] = torch.cat([p[name] for p in parts], split[0]) if split else tensor
        return result


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 6)
        self.moe = MoE(6, nn.Linear(6, 6), 4, ep_size=2, use_rts=False, min_capacity=12)
        self.head = nn.Linear(6, 13)
        with torch.no_grad():  # otherwise all experts start equal, which would hide a mix-up
            for number, parameter in enumerate(self.moe.deepspeed_moe.experts.parameters()):
                parameter += 0.1 * number + 0.03 * (dist.get_rank() % 2)

    def forward(self, tokens):
        hidden, balance, _ = self.moe(self.embed(tokens))
        logits = self.head(hidden).float().flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens.flatten()) + 0.01 * balance


class MoEJob(EngineJob):
    def model(self):
        return Experts()

    def optimizer(self, model, lr):
        everything = {"params": list(model.parameters()), "name": "all"}
        parameters = split_params_into_different_moe_groups_for_optimizer(everything)
        return {"optimizer": torch.optim.AdamW(parameters, lr=lr, eps=1e-4)}

    def whole(self, local):
        def renumber(name, rank):
            return re.sub(r"(?<=_experts\.)\d", lambda n: str(int(n[0]) + 2 * (rank % 2)), name)

        return {
            renumber(n, r): t for r, part in enumerate(from_all(local)) for n, t in part.items()
        }


class PipelineJob(EngineJob):
    def model(self):
        def project(embedding, hidden):
            return hidden @ embedding.weight.T

        layers = [
            TiedLayerSpec("embed", nn.Embedding, 13, 7),
            LayerSpec(nn.Linear, 7, 5),
            LayerSpec(nn.Linear, 5, 7),
            TiedLayerSpec("embed", nn.Embedding, 13, 7, forward_fn=project),
        ]
        return PipelineModule(
            layers,
            num_stages=2,
            partition_method="uniform",
            loss_fn=lambda x, y: nn.functional.cross_entropy(x.float().flatten(0, 1), y.flatten()),
        )

    def batches(self, index):
        return iter([(self.tokens(index, micro),) * 2 for micro in range(2)])

    def step(self, index):
        self.engine.train_batch(self.batches(index))

    def evaluate(self):
        return self.engine.eval_batch(self.batches(99)).item()

    def whole(self, local):
        return {name: tensor for part in from_all(local) for name, tensor in part.items()}
