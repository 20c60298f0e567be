"""Notices a model that is being trained by an optimizer which its Checkpointer was not given."""

import logging

from deltastore.model import LiveModel

log = logging.getLogger("deltastore")


class OptimizerWatch:
    """An optimizer's step counts as a write to its parameters. One through `.data` does not."""

    def __init__(self, *, is_on: bool) -> None:
        self._is_on, self._writes = is_on, dict[str, int]()

    def note_own_write(self) -> None:
        self._writes = {}

    def note_save(self, model: LiveModel) -> None:
        if not self._is_on:
            return
        before = self._writes
        self._writes = {
            name: parameter._version
            for parameter, name in model.parameters.values()
            if model.requires_grad.get(name) and name not in model.stepped
            if not parameter.is_inference()
        }
        names = [name for name, count in before.items() if self._writes.get(name, count) != count]
        if names:
            self._is_on = False
            log.warning(
                "The parameters %s are being trained, but the Checkpointer has no optimizer for "
                "them, so its state is not saved. Pass it as optimizer=. To save only the weights, "
                "pass optimizer=[].",
                names[:5],
            )
