"""The hook on one LightningModule, tied to a Trainer's checkpoints.

The callback's entry in a checkpoint is a dict:

    update_freq, trained  what a hook must be built with to load the state
    state or folder       the state itself, or where it lies inside a sharded checkpoint
    live                  the live weights, if the checkpoint's own are the monitored average
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from scale_bema.averaging import weight_sample
from scale_bema.averaging.average_set import AverageSet, Choice
from scale_bema.averaging.blend import LIVE
from scale_bema.errors import CheckpointError
from scale_bema.file_names import AVERAGE_STATE, CALLBACK_STATE
from scale_bema.hook import attach
from scale_bema.parallel import ranks
from scale_bema.sharding.names import named_tensors, plain_name

_open: WeakSet["ModuleHook"] = WeakSet()
"""The hooks that are still attached, of all callbacks."""


def close_hooks_of(module: LightningModule) -> None:
    """Another callback may have trained `module` before, and a model takes only one hook."""
    for hook in list(_open):
        if hook.module is module:
            hook.close()


class ModuleHook:
    """Stays attached after `fit`, for `validate` and `test`, until the module trains again."""

    def __init__(
        self,
        trainer: Trainer,
        averages: AverageSet,
        saved: dict[str, Any] | None,
        *,
        shard_state: bool,
        **options: Any,
    ) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._swap = ExitStack()
        self._swapped: Choice | None = None
        self._saving_to: Path | None = None
        self._live_entry: dict[str, Any] = {}
        """While averaged weights are being saved, the live ones, from which training goes on."""
        self._monitored: tuple[int, Choice] | None = None
        """The last step at which a ModelCheckpoint got an average's score, and that average."""
        self._final_sample: list[torch.Tensor] = []
        """The weight sample when the Trainer's last call ended."""
        self._final_parameters: list[tuple[int, int]] = []

        close_hooks_of(self.module)
        if saved and "live" in saved:
            _load_live(self.module, saved["live"])
        # Outside `fit` nothing steps, but `attach` needs an optimizer to name the weights.
        fitting = trainer.state.fn == "fit"
        optimizers = trainer.optimizers if fitting else [torch.optim.SGD(self.module.parameters())]
        if shard_state and isinstance(trainer.model, DistributedDataParallel):
            options["shard_state"] = True
        with _training_only(self.module, set(saved["trained"] if saved else ())):
            self.bema = attach(
                trainer.model,
                averages.main,
                optimizer=optimizers[0] if len(optimizers) == 1 else optimizers,
                extra=averages.extra,
                step=trainer.global_step // len(optimizers),  # Lightning counts each one's steps
                **options,
            )
        self.adapter = self.bema.adapter
        _open.add(self)
        self.adapter.intercept(trainer, "save_checkpoint", self._save_checkpoint)
        if saved and "state" in saved:
            self.bema.load_state_dict(saved["state"])
        elif saved:
            self.bema.load(Path(str(trainer.ckpt_path), saved["folder"]))

    @property
    def is_open(self) -> bool:
        return self in _open

    def close(self) -> None:
        self.bema.detach()
        _open.discard(self)

    def swap_in(self, choice: Choice) -> None:
        """Until `swap_out`. Before the first update there is no swap, and so no warning."""
        if self.bema.averages.blend(choice, self.bema.progress) != LIVE:
            self._swap.enter_context(self.bema.swapped(choice))
            self._swapped = choice
            self._swap.callback(setattr, self, "_swapped", None)

    def swap_out(self, *, monitored: bool) -> None:
        """`monitored` says that a ModelCheckpoint will judge this step by the pass that ends."""
        if monitored and self._swapped:
            self._monitored = self.trainer.global_step, self._swapped
        self._swap.close()

    def after_stage(self) -> None:
        """End a swap that an exception left open, before `on_exception` saves a checkpoint."""
        self._swap.__exit__(*sys.exc_info())
        self._monitored = None
        self._final_sample, self._final_parameters = self._weight_sample(), self._parameters()

    def still_follows(self, module: LightningModule) -> bool:
        """False if the user has since loaded other weights, such as `bema/`. A collective."""
        if not self.is_open or module is not self.module:
            return False
        same = self._final_parameters == self._parameters() and all(
            map(torch.equal, self._final_sample, self._weight_sample())
        )
        return not ranks.all_reduce_sum([not same])[0]

    def header(self) -> dict[str, Any]:
        """What must be known of a saved average before a hook can be built to load it."""
        trained = {shard.key for shards in self.adapter.shards for shard in shards}
        if self.bema.sharded:
            trained = ranks.broadcast_object(set(chain(*ranks.gather_object(trained))))
        return {"update_freq": self.bema.config.update_freq, "trained": sorted(trained)}

    def state_for_checkpoint(self) -> dict[str, Any]:
        """The callback's entry. Lightning keeps only rank 0's, which must cover the whole state.

        Plain DDP needs no collective here, so that a rank that fails alone can still save.
        """
        strategy, checkpoint = self.trainer.strategy, self._saving_to
        if checkpoint and getattr(strategy, "strategy_name", None) == "deepspeed":
            return self.header() | {"folder": f"checkpoint/{AVERAGE_STATE}"}  # the engine writes it
        if checkpoint and _saves_folders(strategy):
            checkpoint = ranks.broadcast_object(checkpoint)
            with ranks.raise_on_all_ranks(CheckpointError, f"Writing {checkpoint}"):
                if ranks.rank() == 0 and checkpoint.is_file():  # as Lightning is about to
                    checkpoint.unlink()
            self.bema.save(checkpoint / CALLBACK_STATE)
            return self.header() | {"folder": CALLBACK_STATE}
        return self.header() | {"state": self.bema.state_dict()} | self._live_entry

    def _save_checkpoint(self, save: Callable, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save the weights that a monitored score describes, or else the live ones.

        It also notes the path, which no event has.
        """
        self._saving_to = Path(filepath)
        try:
            with ExitStack() as swaps:
                if self._swapped:
                    swaps.enter_context(self.bema.swapped("live"))
                if self._monitored and self._monitored[0] == self.trainer.global_step:
                    self._live_entry = {"live": self._copy_trained()}
                    swaps.enter_context(self.bema.swapped(self._monitored[1]))
                save(filepath, *args, **kwargs)
        finally:
            self._saving_to, self._live_entry = None, {}

    def _copy_trained(self) -> dict[str, torch.Tensor]:
        """Copy the averaged tensors to the host. A tied weight has one copy under all its names."""
        tensors = named_tensors(self.module)
        keys = (*self.header()["trained"], *self.bema.listener.average.statistics.keys)
        copies = {tensors[key]: tensors[key].detach().to("cpu", copy=True) for key in keys}
        return {name: copies[tensor] for name, tensor in tensors.items() if tensor in copies}

    def _parameters(self) -> list[tuple[int, int]]:
        """Each one's identity and version counter, which show even a load of the same values.

        Lightning's move of a DTensor back to the host changes its counter too.
        """
        parameters = self.module.parameters()
        return [(id(p), 0 if isinstance(p, DTensor) else p._version) for p in parameters]

    def _weight_sample(self) -> list[torch.Tensor]:
        return [part for _, part in weight_sample.take(self.adapter.shards, self.adapter.masters())]


@torch.no_grad()
def _load_live(module: LightningModule, live: dict[str, torch.Tensor]) -> None:
    """Replace the average that Lightning has loaded. The strategy may since have been changed."""
    tensors = named_tensors(module)
    for key, values in live.items():
        target = tensors.get(key)
        if target is None or target.shape != values.shape:
            raise CheckpointError(f"The checkpoint's {key} is from another model.")
        if isinstance(target, DTensor):
            values = distribute_tensor(values, target.device_mesh, target.placements)
        target.copy_(values)


@contextmanager
def _training_only(module: LightningModule, names: set[str]) -> Iterator[None]:
    """Inside, just `names` take gradients: the saved run may have frozen or unfrozen layers."""
    parameters = {plain_name(name): p for name, p in module.named_parameters()}
    with ExitStack() as undo:
        if names and names <= parameters.keys():  # not so for FSDP1's flat parameters
            for name, parameter in parameters.items():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(name in names)
        yield


def _saves_folders(strategy: Any) -> bool:
    """Whether ModelParallelStrategy or FSDPStrategy is set to write a sharded checkpoint."""
    distributed = getattr(strategy, "_save_distributed_checkpoint", False)
    return distributed or getattr(strategy, "_state_dict_type", None) == "sharded"
