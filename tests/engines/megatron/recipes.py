"""The optimizers of published recipes, and one that scale_bema has never seen."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tests.engines.megatron.jobs import MegatronJob, Setup


@dataclass(frozen=True)
class Recipe(Setup):
    job: type = MegatronJob

    def __call__(self):
        return self.job(self)


class Offloaded(MegatronJob):
    """The precision-aware optimizer with CPU offload."""

    def _master_slice(self, part, parameter, own):
        inner = part.optimizer
        group, index = part.model_param_group_index_map[parameter]
        return inner.param_to_inner_param[inner.param_groups[group]["params"][index]].detach()


class PrecisionAware(MegatronJob):
    """Megatron's side of it is real. torch's Adam steps in place of Transformer Engine's."""

    def _build_optimizer(self, config):
        # The public option would also pass torch's Adam arguments that it does not take.
        derived = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
        vars(config).pop(derived, None)
        config.__class__ = type("Config", (type(config),), {derived: True})
        optimizer = super()._build_optimizer(config)
        for part in optimizer.chained_optimizers:
            part.optimizer.register_step_pre_hook(self._take_gradients)
        return optimizer

    def _take_gradients(self, inner, *_):
        for group in inner.param_groups:
            for weights in group["params"]:
                weights.grad = weights.decoupled_grad.to(weights.dtype)

    def _master_slice(self, part, parameter, own):
        return own


class LayerWiseMuon(MegatronJob):
    """torch's Muon stands in for that of emerging-optimizers, which needs Python 3.12."""

    def _data_parallel(self, config, module):
        from megatron.core.optimizer import layer_wise_optimizer

        if not has_layer_wise_layouts():
            return super()._data_parallel(config, module)
        compute_layout = layer_wise_optimizer.configure_ddp_for_layer_wise_optimizer(
            [module],
            config,
            use_layer_wise_distributed_optimizer=True,
            layer_wise_param_layout=self.setup.optimizer_options["layer_wise_param_layout"],
        )
        layout = compute_layout(
            list(module.parameters()),
            config.bucket_size,
            self.groups.get_data_parallel_world_size(),
            config,
            expert_data_parallel_world_size=self.groups.get_expert_data_parallel_world_size(),
        )
        return super()._data_parallel(config, module, full_param_layout=layout)

    def _build_optimizer(self, config):
        from megatron.core import optimizer
        from megatron.core.optimizer import muon

        def build(groups, **_):
            return torch.optim.Muon(groups, config.lr)

        optimizer.HAVE_EMERGING_OPTIMIZERS = muon.HAVE_EMERGING_OPTIMIZERS = True
        if not has_layer_wise_layouts():
            muon.TensorParallelMuon = build
            return muon.get_megatron_muon_optimizer(
                config, self.chunks, layer_wise_distributed_optimizer=True
            )
        optimizer._create_emerging_optimizer = lambda _, groups, *rest: (build(groups), None)
        config.optimizer, config.use_layer_wise_distributed_optimizer = "muon", True
        return super()._build_optimizer(config)

    def _master(self, parameter):
        stepped = {id(p) for part in _leaves(self.optimizer) for p in part.get_parameters()}
        master = getattr(parameter, "main_param", parameter)
        whole = id(master) in stepped and master.shape == parameter.shape
        mine = master.detach().clone() if whole else self._own_slice(parameter)
        dist.all_reduce(mine, group=self._replicas(parameter))
        return mine

    def _distributed_parts(self):
        return _leaves(self.optimizer)


def _leaves(optimizer):
    parts = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def has_layer_wise_layouts():
    from megatron.core.optimizer import layer_wise_optimizer

    return hasattr(layer_wise_optimizer, "configure_ddp_for_layer_wise_optimizer")


class Opaque:
    """An optimizer of a user's own, which shows nothing of its masters."""

    def __init__(self, hidden):
        self.step, self.zero_grad = hidden.step, hidden.zero_grad
        self.scale_loss = hidden.scale_loss


class Unknown(MegatronJob):
    def _build_optimizer(self, config):
        self.hidden = super()._build_optimizer(config)
        return Opaque(self.hidden)

    def _distributed_parts(self):
        return self.hidden.chained_optimizers

    def _master(self, parameter):
        return super()._master(parameter) if self.setup.distributed else parameter.detach().float()

    def _master_slice(self, part, parameter, own):
        return own

    def local_elements(self):
        if self.setup.distributed:
            return sum(p.numel() for group in self.hidden.param_groups for p in group["params"])
        return sum(
            math.ceil(bucket.grad_data.numel() / buffer.data_parallel_world_size)
            for chunk in self.chunks
            for buffer in chunk.buffers + chunk.expert_parallel_buffers
            for bucket in buffer.buckets
        )
