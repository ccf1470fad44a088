"""Under SLURM, Lightning saves in a signal handler, wherever each rank is. Put that off to a common step."""

import signal
import threading
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from embzarr.torch.ranks.collective import collective_for
from embzarr.torch.ranks.preemption import Preemption


class Requeue(Callback):
    """Runs Lightning's own handler on every rank, after the same optimizer step or batch of validation."""

    def __init__(self, number: signal.Signals, timeout: float) -> None:
        self._number, self._timeout = number, timeout
        self._handler: Any = None
        self._preemption: Preemption | None = None
        self._step = self._validated = self._moments = 0

    @classmethod
    def attach(cls, trainer: Trainer, timeout: float) -> None:
        environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        callbacks = vars(trainer)["callbacks"]
        is_needed = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        if is_needed and environment.requeue_signal and not any(isinstance(each, cls) for each in callbacks):
            callbacks.append(cls(signal.Signals(environment.requeue_signal), timeout))

    def on_sanity_check_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_start(trainer)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Lightning has set its handler by now, which it does only on the main thread."""
        if self._preemption or threading.current_thread() is not threading.main_thread():
            return
        self._handler, self._step = signal.getsignal(self._number), trainer.global_step
        if callable(self._handler):
            self._preemption = Preemption([self._number], self._timeout)
            self._preemption.connect(collective_for(None, self._timeout))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step != self._step:  # else gradients are being accumulated, which no save holds
            self._step = trainer.global_step
            self._pass(is_common=True)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self._pass(is_common=False)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self._pass(is_common=True)

    def _pass(self, is_common: bool) -> None:
        """`is_common` is whether every rank comes by here.

        Ranks may have more or fewer batches to validate, so those are counted in a position's low bits.
        """
        if is_common:
            self._moments += 1
            self._validated = 0
        else:
            self._validated += 1
        position = self._moments << 32 | self._validated
        if self._preemption and self._preemption.is_due(position, is_saving=True):
            self._handler(self._number, None)
            self._preemption.saved()  # only now, as the signal may reach this rank during the save

    def on_train_end(self, *_: Any) -> None:
        preemption, self._preemption = self._preemption, None
        if preemption:
            preemption.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
