"""What a check is made of: seeded inputs, and comparisons that say in words what went wrong."""

import copy
import math
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._device import Pretend, is_there, tensors_in

GRADIENT_HINT = (
    "If the value is right, then a part that should learn is cut off, as by `detach` or `no_grad`, "
    "or a part that should be a constant is not."
)
MISSES, ENTRIES = 8, 24  # a symptom has the first of the failed comparisons, and of their entries


class Wrong(Exception):
    """What was expected and what came, and then a hint."""

    def __init__(self, seen: str, hint: str) -> None:
        super().__init__(f"{seen}. {hint}".strip())
        self.seen = seen


class Miss(NamedTuple):
    """A comparison of numbers that has failed."""

    place: int  # among the check's comparisons
    said: str
    hint: str
    got: Tensor
    wanted: Tensor
    limit: Tensor  # how far each entry may lie from another, and still count as the same


class _Over(Exception):
    """The part that is being marked has ended."""


class Exam:
    """With no `answers` it records what the reference gives. With them, it compares.

    A check is run once for each `part` of its points, and only that part's comparisons count:
    those of the "gradient", those after `_edge_cases()`, or the others, which are the "formula".
    """

    def __init__(self, seed: int, answers: list[Any] | None = None, part: str = "") -> None:
        self.random = random.Random(seed)  # Python's, so that every machine gets the same inputs
        self.answers = None if answers is None else iter(answers)
        self.recorded: list[Any] = []
        self.hint = ""  # the equation that the feedback points to
        self.part, self.at = part, "formula"
        self.misses: list[Miss] = []
        torch.manual_seed(seed)

    def run(self, check: Callable[[Any, "Exam"], None], module: Any) -> None:
        """Raises the first fault. After a wrong number it goes on, to see if a factor holds."""
        try:
            check(module, self)
        except Exception as error:
            if not (self.misses or isinstance(error, _Over)):
                error.hint = self.hint * (self.at == "edge cases")  # type: ignore[attr-defined]
                raise
        if self.misses:
            got = torch.cat([miss.got for miss in self.misses])
            wanted = torch.cat([miss.wanted for miss in self.misses])
            factor = pattern(got, wanted) if len(self.misses) > 1 else ""
            raise Wrong(self.misses[0].said + factor, self.misses[0].hint)

    @property
    def symptom(self) -> dict[str, list[float]]:
        """This run's first wrong values, by the places of their comparisons."""
        return {str(miss.place): miss.got[:ENTRIES].tolist() for miss in self.misses[:MISSES]}

    def shows(self, symptom: dict[str, list[float]]) -> bool:
        """Has it given the same wrong values as the run with that symptom?"""
        if symptom.keys() != self.symptom.keys():
            return False
        return all(_is_near(miss, symptom[str(miss.place)]) for miss in self.misses[:MISSES])

    @property
    def counts(self) -> bool:
        return self.part in ("", self.at)

    def _edge_cases(self, hint: str = "") -> None:
        """The rest of the check is about these."""
        if self.part not in ("", "edge cases"):
            raise _Over
        self.at, self.hint = "edge cases", hint or self.hint

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = [self.random.gauss(0, scale) for _ in range(math.prod(shape))]
        return torch.tensor(values).view(shape)

    def randint(self, high: int, n: int) -> Tensor:
        return torch.tensor([self.random.randrange(high) for _ in range(n)])

    def scrambled(self, module: Any) -> Any:
        """The module with new weights. A target then differs from its online network."""
        for weight in module.parameters():
            weight.data = self.randn(*weight.shape, scale=0.7)
        return module

    def call(self, function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Call a function that must leave its arguments as they were."""
        tensors = [value for value in given if isinstance(value, Tensor)]
        before = [value.detach().clone() for value in tensors]
        result = function(*given, **named)
        is_untouched = all(map(torch.equal, tensors, before))
        self.expect(
            is_untouched, "its arguments to be left as they were", "it changed one in place"
        )
        return result

    def expect(self, is_so: Any, expected: str, came: str) -> None:
        if self.counts and not is_so:
            raise Wrong(f"Expected {expected}, but {came}", self.hint)

    def same(self, what: str, got: Any, within: float = 1e-4, floor: float = 0.1) -> None:
        """`got` must be the reference's, to `within` of its largest entry or of `floor`."""
        self.expect(got is not None, f"a value for {what}", "got None")
        got = torch.as_tensor(got, dtype=torch.float64).detach()
        self.recorded.append(got.tolist())
        if self.answers is None:
            return
        wanted = torch.tensor(next(self.answers), dtype=torch.float64)
        if not self.counts:
            return
        shapes = [f"shape {[*x.shape]}" if x.dim() else "one number" for x in (wanted, got)]
        if got.shape != wanted.shape:
            hint = "Print the shape after each of your lines, to see where it goes astray."
            raise Wrong(
                f"Expected {shapes[0]} for {what}, but got {shapes[1]}", f"{self.hint} {hint}"
            )
        limit = within * (wanted.abs() + max(wanted.abs().median().item(), floor))
        wrong = (~((got - wanted).abs() <= limit)).nonzero()
        if len(wrong):
            at = tuple(wrong[0].tolist())
            where = f"entry {[*at]} of {what}" if at else what
            said = f"Expected {wanted[at]:.6g} for {where}, but got {got[at]:.6g}"
            values = (each.flatten() for each in (got, wanted, 2 * within * (got.abs() + floor)))
            self.misses.append(Miss(len(self.recorded), said, self.hint, *values))

    def same_truth(self, what: str, got: Any) -> None:
        self.recorded.append(bool(got))
        wanted = bool(got) if self.answers is None else next(self.answers)
        if self.counts and got != wanted:
            said = f"Expected {wanted} for {what}, but got {got}"
            values = torch.tensor([[bool(got)], [wanted], [0]]).double()
            self.misses.append(Miss(len(self.recorded), said, self.hint, *values))

    def same_float(self, what: str, got: Any, **tolerance: float) -> None:
        self.expect(
            isinstance(got, float), f"a Python float for {what}", f"got a {type(got).__name__}"
        )
        self.same(what, got, **tolerance)

    def same_gradients(self, what: str, loss: Tensor, of: Iterable[tuple[str, Tensor]]) -> None:
        """A tensor that no gradient reaches counts as having one of 0."""
        before, hint, self.at, self.hint = self.at, self.hint, "gradient", GRADIENT_HINT
        self.expect(loss.requires_grad, f"a gradient from {what}", "it is detached")
        if self.counts:
            loss.backward()
        for name, tensor in of:
            gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            self.same(f"the gradient of {what} with respect to {name}", gradient, 1e-3)
        self.at, self.hint = before, hint

    def _on_a_gpu(self, function: Callable[..., Any], *given: Any) -> None:
        """Call it with these tensors and modules on a pretend GPU. Its results must stay there."""
        self.hint = "This is on a GPU: make each new tensor on the device of your inputs."
        moved = [*copy.deepcopy(given)]
        with Pretend() as gpu:
            moved = [x.to(gpu.device) if isinstance(x, Tensor | nn.Module) else x for x in moved]
            is_kept = all(map(is_there, tensors_in(function(*moved))))
        self.expect(is_kept, "a result on its inputs' device", "it is on the CPU")

    def _on_images(self, what: str, compute: Callable[[], Tensor]) -> None:
        self.hint = "Hand the networks each batch in the shape that it came in."
        try:
            value = compute()
        except (RuntimeError, ValueError) as error:
            self.expect(False, "it to take images too", f"it raised {type(error).__name__}")
        self.same(f"{what}, on images", value)

    def has_moved(self, what: str, before: Tensor, after: Tensor) -> None:
        if self.counts and before.equal(after):
            raise Wrong(
                f"Expected {what} to change, but they did not move at all",
                "Is it these that you change? And `a = a + b` only gives the name `a` a new "
                "tensor, while the network keeps its old one: see the lesson on changes in place.",
            )

    def finite(self, what: str, got: Tensor) -> None:
        self.expect(got.isfinite().all(), f"a finite value for {what}", "got NaN or infinity")

    def refuses(self, what: str, function: Callable[..., Any], *given: Any) -> None:
        try:
            function(*given)
            came = "it returned a value"
        except ValueError:
            return
        except (RuntimeError, IndexError, ZeroDivisionError) as error:
            came = f"it raised {type(error).__name__}"
        self.expect(False, f"a ValueError for {what}", came)


def _is_near(miss: Miss, values: list[float]) -> bool:
    ours, theirs = miss.got[:ENTRIES], torch.tensor(values, dtype=torch.float64)
    is_equal = ours.isclose(theirs, equal_nan=True)  # even if it is not finite
    return bool((is_equal | ((ours - theirs).abs() <= miss.limit[:ENTRIES].nan_to_num(0, 0))).all())


def pattern(got: Tensor, wanted: Tensor) -> str:
    """A wrong factor is the commonest slip, and the easiest to find once it is named."""
    ratio, values = (got / wanted)[wanted.abs() > 1e-6], wanted[wanted.abs() > 1e-6].float()
    if len(values.unique()) < 2 or not ratio.isfinite().all() or ratio.max() - ratio.min() > 1e-3:
        return ""
    factor = ratio.mean().item()
    return f" ({factor:.3g} times as much)" if abs(factor - 1) > 0.01 and factor else ""


def network(before: int, after: int, batch_norm: bool = False) -> nn.Module:
    """A small network that is not linear, so that the order of its uses matters."""
    norm = [nn.BatchNorm1d(after)] * batch_norm
    return nn.Sequential(nn.Linear(before, after), *norm, nn.Tanh())


def _image_network(after: int) -> nn.Module:
    """For images [N, 2, 3, 3], and for nothing else."""
    return nn.Sequential(nn.Conv2d(2, after, 3), nn.Flatten(), nn.Tanh())


def weights_of(module: nn.Module) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])
