"""Runs one training step, and reports its forward pass, backward pass and optimiser update as layers."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from layerlag.diagnose.engines.torch.layers import Label, Observer
from layerlag.diagnose.engines.torch.tensors import tensors_in
from layerlag.kernels.errors import LayerlagError


@dataclass(frozen=True)
class Training:
    optimizer: Any = None

    def __post_init__(self) -> None:
        if self.optimizer is not None and not isinstance(self.optimizer, torch.optim.Optimizer):
            raise LayerlagError(
                f"`optimizer` takes a torch.optim.Optimizer, and got {type(self.optimizer).__name__}."
            )

    def step(self, forward: Callable[[Observer | None], Any], observer: Observer | None) -> Any:
        """Returns the result of the forward pass."""
        names_backward = _BackwardNames(observer) if observer else None
        loss = _loss(result := forward(names_backward))
        if names_backward:
            names_backward.follow(loss)
        loss.backward()
        if self.optimizer and observer:
            observer.begin()
            self._update(forward)
            observer.end()
            observer.name(Label("optimizer", type(self.optimizer).__name__))
        elif self.optimizer:
            self._update(forward)
        return result

    def _update(self, forward: Callable[[None], Any]) -> None:
        """Runs the optimiser. If it requires a closure, as L-BFGS does, it gets one that reruns the model."""

        def evaluate() -> Any:
            self.optimizer.zero_grad()
            (loss := _loss(forward(None))).backward()
            return loss

        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.optimizer.step(*([evaluate] if closure and closure.default is closure.empty else []))

    def state(self, module: Any) -> dict[str, Any]:
        """The optimiser's tensors, named as `layerlag.probes.Watcher` names them: `weight[exp_avg]`."""
        names = {id(tensor): name for name, tensor in module.named_parameters()}
        return {
            f"{names.get(id(parameter), f'parameter {index}')}[{key}]": value
            for index, (parameter, state) in enumerate(self.optimizer.state.items() if self.optimizer else ())
            for key, value in state.items()
            if isinstance(value, torch.Tensor)
        }

    def notes(self, module: Any, result: Any) -> list[str]:
        notes = [f"The figures are for a training step, in {'train' if module.training else 'eval'} mode."]
        if _own_loss(result) is None:
            notes.append("The module returns no loss, so the sum of its outputs was used as the loss.")
        return notes


def _loss(result: Any) -> Any:
    """The module's own loss, or else the sum of its outputs."""
    if not (outputs := _differentiable(result)):
        raise LayerlagError(
            "returns nothing that has a gradient, so it has no backward pass. "
            "Return the loss, and leave some parameters unfrozen."
        )
    return sum(map(torch.sum, outputs)) if (loss := _own_loss(result)) is None else loss


def _own_loss(result: Any) -> Any:
    """The first differentiable result that is a single number, or None. One called `loss` is preferred."""
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    return next((item for item in _differentiable([named, result]) if item.numel() == 1), None)


def _differentiable(result: Any) -> list[Any]:
    return [item for item in tensors_in(result) if item.requires_grad]


class _BackwardNames:
    """Wraps an observer. Names each backward layer after the forward layer that made its autograd node."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._first = observer, 0
        self._labels: dict[int, Label] = {}

    def begin(self) -> None:
        self._first = torch.autograd._get_sequence_nr()
        self._observer.begin()

    def end(self) -> None:
        self._observer.end()

    def name(self, label: Label) -> None:
        self._observer.name(label)
        made = range(self._first, torch.autograd._get_sequence_nr())
        self._labels.update(dict.fromkeys(made, Label(f"{label.layer}:backward", label.op)))

    def follow(self, loss: Any) -> None:
        """Hooks the loss's autograd nodes that a forward layer made, to report each as a layer."""
        waiting, seen = [loss.grad_fn], {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                if label := self._labels.get(node._sequence_nr()):
                    self._watch(node, label)
                waiting += (following for following, _ in node.next_functions)

    def _watch(self, node: Any, label: Label) -> None:
        def leave(*_: object) -> None:
            self._observer.end()
            self._observer.name(label)

        node.register_prehook(lambda _: self._observer.begin())
        node.register_hook(leave)
