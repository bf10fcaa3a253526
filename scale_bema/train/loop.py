"""The training loop: each step, and the checkpoints and evaluations between steps."""

import hashlib
import math

from scale_bema.errors import NonFiniteError
from scale_bema.hook.reporting import reported
from scale_bema.metrics import MetricLogger
from scale_bema.parallel import ranks
from scale_bema.train import malloc
from scale_bema.train.checkpoints import Checkpointer
from scale_bema.train.evaluation import Evaluator, ExactMatch
from scale_bema.train.job import Job
from scale_bema.train.preemption import Interrupted, StopSignals
from scale_bema.train.progress import Display, Profiler, StepMeter
from scale_bema.train.settings import ResolvedSettings

MAX_SKIPS = 5
"""Steps in a row that the engine may skip before the run counts as diverged."""
MAX_FP16_SKIPS = 100
"""The same under fp16, where the loss scale may have to be halved 32 times."""


class Loop:
    """Every rank calls every method."""

    def __init__(
        self, job: Job, signals: StopSignals, metrics: MetricLogger, display: Display
    ) -> None:
        self._job, self._signals, self._metrics, self._display = job, signals, metrics, display
        self._order = job.data.order(job.config.seed)
        self._meter, self._checkpointer = StepMeter(job), Checkpointer(job)
        kinds = [Evaluator, ExactMatch] if job.config.exact_match.on else [Evaluator]
        self.evaluators = [kind(job, signals) for kind in kinds]
        self._skips = 0  # steps in a row that the engine has skipped

    def run(self, profiler: Profiler) -> None:
        """Train to the last step. When asked to stop sooner, save and raise `Interrupted`."""
        job, config = self._job, self._job.config
        stop_at = job.step + (config.exit_after_steps or math.inf)
        malloc.empty_cache()
        malloc.keep_freed_memory()
        with self._checkpointer:
            try:
                # A step is saved before it is evaluated, so a resumed run may start by evaluating.
                self._evaluate_if_due()
                if job.step == config.steps:
                    return
                with self._display.progress("Training", config.steps - job.step) as advance:
                    while job.step < config.steps:
                        with profiler.step(job.step + 1):
                            self._step_and_save(stop_at)
                        advance(1)
                self._evaluate_if_due()
            except Interrupted:
                self._save(blocking=True)
                raise

    def _step_and_save(self, stop_at: float) -> None:
        """One step, and the checkpoint and evaluation that are due after it."""
        job, config = self._job, self._job.config
        signalled = self.step()
        if signalled or stop_at <= job.step < config.steps:
            raise Interrupted
        last = job.step == config.steps
        # No save after a skipped step: weights that overflow must not displace good checkpoints.
        if last or (self._due(config.save_every) and not self._skips):
            self._save(blocking=last)
        if not last:  # `run` makes the last evaluation, outside training's progress bar
            self._evaluate_if_due()

    def step(self) -> bool:
        """Train on one global batch. Returns whether any rank has been told to stop."""
        job, config = self._job, self._job.config
        self._meter.start()
        rows = self._order.take(job.examples, config.global_batch_size)
        batch = job.batch(job.data.train, rows)
        job.step += 1
        job.examples += len(rows)

        job.backend.reseed(step_seed(config.seed, job.step))
        lr = learning_rate(config, job.step)
        # The hook updates the averages in here, right after the optimizer's step.
        result = job.backend.train_step(batch.share, batch.loss_tokens, lr)

        # One all-reduce sums the losses, and tells every rank if any had a signal or a failed save.
        saver = self._checkpointer.saver
        loss_sum, router_loss, signalled, save_failed = ranks.all_reduce_sum(
            [result.loss_sum, result.router_aux_loss or 0.0, self._signals.received, saver.failed]
        )
        if save_failed:
            saver.wait()  # raises its error, on all ranks at this step
        loss = loss_sum / batch.loss_tokens
        values = self._meter.read(batch, loss, result)
        if result.router_aux_loss is not None:
            values["train/router_aux_loss"] = router_loss
        self._metrics.log(job.step, values)
        self._check_health(loss, applied=result.applied)
        return bool(signalled)

    def _check_health(self, loss: float, *, applied: bool) -> None:
        """Raise if training has diverged: the loss is not finite, or every step is skipped."""
        self._skips = 0 if applied else self._skips + 1
        if applied and not math.isfinite(loss):
            problem = f"The loss is {loss}"
        elif self._skips >= (MAX_FP16_SKIPS if self._job.config.precision == "fp16" else MAX_SKIPS):
            problem = f"The gradients have not been finite for {self._skips} steps"
        else:
            return
        raise NonFiniteError(
            f"{problem} at step {self._job.step}: training has diverged. Go on from an earlier "
            f"checkpoint with --resume_from and a lower --lr."
        )

    def _evaluate_if_due(self) -> None:
        """Score the live and averaged weights on the held-out examples, and log that."""
        if not self._due(self._job.config.eval_every):
            return
        malloc.empty_cache()
        step, choices = self._job.step, reported(self._job.bema)
        for evaluator in self.evaluators:
            work = len(choices) * len(evaluator.rows)
            with self._display.progress("Evaluating", work) as advance:
                scores = {name: evaluator.score(each, advance) for name, each in choices.items()}
            evaluator.by_step[step] = scores
            self._metrics.log(step, {f"eval/{n}/{evaluator.metric}": s for n, s in scores.items()})

    def _save(self, *, blocking: bool) -> None:
        self._metrics.flush()  # no step that a checkpoint covers may be missing from the curves
        self._checkpointer.save(blocking=blocking)

    def _due(self, every: int) -> bool:
        step = self._job.step
        return step == self._job.config.steps or (every > 0 and step > 0 and step % every == 0)


def learning_rate(settings: ResolvedSettings, step: int) -> float:
    """The rate of `step`, counted from 1. The first step after warm-up has the peak."""
    warmup = settings.lr_warmup_iters
    if step <= warmup:
        return settings.lr * step / warmup
    decay = settings.steps - warmup
    if settings.lr_decay_style == "wsd":
        decay = settings.lr_wsd_decay_iters or min(decay, math.ceil(settings.steps / 10))
    progress = max(0, step - 1 - (settings.steps - decay)) / decay
    remaining = {
        "constant": 1.0,
        "linear": 1 - progress,
        "wsd": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[settings.lr_decay_style]
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining


def step_seed(seed: int, step: int) -> int:
    """The random seed of a step, so that a checkpoint needs no generator state.

    It is a hash, so that adding a rank's number never gives the seed of a neighbouring step.
    """
    return 1 + int.from_bytes(hashlib.sha256(f"{seed}/{step}".encode()).digest()[:4]) // 4
