"""The checks of ood.py and frechet.py. Each is given the module, and an exam."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .exam import Exam


def ensembles(exam: Exam) -> Iterator[tuple[str, Tensor]]:
    for shape, scale in ((3, 5, 4), 2), ((2, 7, 3), 10), ((1, 4, 6), 1), ((5, 1, 2), 1):
        yield f"random logits of shape {[*shape]}", exam.randn(*shape, scale=scale)
    exam._edge_cases()
    yield "logits near 1,000", (4 * exam.randn(2, 3, 4)).round() + 1000
    yield "two members with the logits (0, -200)", torch.tensor([[[0.0, -200]]] * 2)


def classifiers(exam: Exam) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Right about half of the time, so too sure in some bins and too modest in others."""
    for n, classes in (60, 4), (25, 10), (7, 2), (1, 3):
        log_probs = exam.randn(n, classes, scale=2).log_softmax(dim=1)
        y = torch.where(exam.randint(2, n) == 0, log_probs.argmax(dim=1), exam.randint(classes, n))
        yield f"{n} random predictions of {classes} classes", log_probs, y


def marginalize(ood: Any, exam: Exam) -> None:
    exam.hint = "Section 4: the log of the mean of the members' probabilities, even of tiny ones."
    for what, logits in ensembles(exam):
        exam.same(what, exam.call(ood.marginalize, logits), floor=3)
    exam._on_a_gpu(ood.marginalize, exam.randn(2, 3, 4))


def nll(ood: Any, exam: Exam) -> None:
    exam.hint = "It is the mean over the images of -log p(label), and the input is already a log."
    for what, log_probs, y in classifiers(exam):
        exam.same_float(what, exam.call(ood.nll, log_probs, y))
    exam._edge_cases()
    exam.same("a label at log p = -200", ood.nll(torch.tensor([[0.0, -200]]), torch.tensor([1])))
    certain = torch.tensor([[1.0, 0], [0.5, 0.5]]).log()
    exam.same("another class at a probability of 0", ood.nll(certain, torch.tensor([0, 1])))
    exam._on_a_gpu(ood.nll, *next(classifiers(exam))[1:])


def binned(exam: Exam) -> Iterator[tuple[str, Tensor, Tensor, tuple[int, ...]]]:
    for (what, log_probs, y), bins in zip(classifiers(exam), [(), (4,), (1,), (10,)], strict=True):
        yield f"{what}, with bins = {(*bins, 'the default')[0]}", log_probs, y, bins
    what, log_probs, y = next(classifiers(exam))
    yield f"{what}, with bins = 7", log_probs, y, (7,)
    exam._edge_cases()
    p = torch.tensor(
        [[0.92, 0.08, 0], [1, 0, 0], [0.5, 0.25, 0.25], [0.4, 0.3, 0.3], [0.6, 0.4, 0]]
    )
    y = torch.tensor([0, 1, 0, 1, 1])
    yield "the confidences 0.92, 1, 0.5, 0.4 and 0.6, with bins = 4", p.log(), y, (4,)


def reliability(ood: Any, exam: Exam) -> None:
    exam.hint = (
        "Give only the occupied bins, the lowest first. A confidence on an edge, such as 1, "
        "belongs to the bin below that edge."
    )
    for what, log_probs, y, bins in binned(exam):
        found = exam.call(ood.reliability, log_probs, y, *bins)
        exam.expect(len(found) == 3, "three tensors", f"got {len(found)}")
        for name, values in zip(("shares", "confidences", "accuracies"), found, strict=True):
            exam.same(f"the bins' {name} of {what}", values)
    exam._on_a_gpu(lambda *given: len(ood.reliability(*given)), *next(classifiers(exam))[1:])


def ece(ood: Any, exam: Exam) -> None:
    exam.hint = "ECE is the sum over the bins of share * |mean confidence - accuracy|."
    for what, log_probs, y, bins in binned(exam):
        exam.same_float(what, exam.call(ood.ece, log_probs, y, *bins))
    exam._on_a_gpu(ood.ece, *next(classifiers(exam))[1:])


def entropy(ood: Any, exam: Exam) -> None:
    exam.hint = "H = -sum of p ln p. The classes are the last axis, however many axes there are."
    for shape in (5, 3), (2, 3, 7), (1, 4), (6,):
        log_probs = exam.randn(*shape, scale=3).log_softmax(dim=-1)
        exam.same(f"log-probabilities of shape {[*shape]}", exam.call(ood.entropy, log_probs))
    exam._edge_cases()
    p = torch.tensor([[1, 0, 0], [0.5, 0, 0.5]])
    exam.same("probabilities of which some are 0", exam.call(ood.entropy, p.log()))
    exam._on_a_gpu(ood.entropy, p.log())


def mutual_information(ood: Any, exam: Exam) -> None:
    exam.hint = "I = H(the mean prediction) - the mean of the members' H, for each image."
    for what, logits in ensembles(exam):
        exam.same(what, exam.call(ood.mutual_information, logits), floor=1)
    exam.hint = "Rounding can leave it a little below 0."
    least = ood.mutual_information(exam.randn(1, 300, 7).repeat(3, 1, 1)).min()
    exam.expect(least >= 0, "no negative value for three equal members", f"got {least:.2g}")
    exam._on_a_gpu(ood.mutual_information, exam.randn(2, 3, 4))


def auroc(ood: Any, exam: Exam) -> None:
    exam.hint = "AUROC = P(out > in) + P(out = in) / 2, over all pairs of a score from each side."
    for what, inside, outside in (
        ("13 and 7 random scores", exam.randn(13), exam.randn(7) + 1),
        ("OOD scores that are mostly the lower", exam.randn(6) + 1, exam.randn(11)),
        ("scores with many ties", exam.randint(4, 12).float(), exam.randint(5, 9).float()),
        ("scores that are all equal", torch.ones(3), torch.ones(5)),
    ):
        exam.same_float(what, exam.call(ood.auroc, inside, outside))
    exam._edge_cases()
    for what, inside, outside in (
        ("very small scores", exam.randn(8, scale=1e-9), exam.randn(5, scale=1e-9)),
        ("large scores", exam.randn(5) + 500, exam.randn(9) + 500),
        ("close float64 scores", exam.randn(6).double() + 1e9, exam.randn(4).double() + 1e9),
        ("one score a side", torch.zeros(1), torch.ones(1)),
    ):
        exam.same_float(what, exam.call(ood.auroc, inside, outside))
    exam.hint = "Its docstring says what is refused."
    for sides in (torch.ones(0), torch.ones(2)), (torch.ones(2), torch.ones(0)):
        exam.refuses("an empty side", ood.auroc, *sides)
    exam._on_a_gpu(ood.auroc, exam.randn(5), exam.randn(4))


def sqrtm_psd(frechet: Any, exam: Exam) -> None:
    exam.hint = (
        "The root of V diag(w) V' is V diag(sqrt w) V'. Rounding can make a w of 0 negative."
    )
    ordinary = (4, 6, 1), (1, 1, 3), (5, 9, 0.5)
    for d, rank, scale in (*ordinary, (6, 2, 1), (7, 1, 1), (3, 5, 1e-6), (3, 5, 1e4), (2, 2, 0)):
        if (d, rank, scale) not in ordinary:
            exam._edge_cases()
        factor = exam.randn(d, rank, scale=scale).double()
        for dtype, within in (torch.float64, 1e-6), (torch.float32, 1e-2):
            root = exam.call(frechet.sqrtm_psd, (factor @ factor.T).to(dtype))
            what = f"a {d} x {d} matrix of rank {min(d, rank)} and scale {scale**2:g} in {dtype}"
            exam.same(what, root, within, floor=scale or 1e-3)
            exam.expect(root.dtype == dtype, f"a result in {dtype}", f"got {root.dtype}")
    exam._on_a_gpu(frechet.sqrtm_psd, torch.eye(3))


@contextmanager
def _watching_for_asymmetry(frechet: Any, exam: Exam) -> Iterator[None]:
    """A root by `eigh` reads only half of its matrix, and so gives a wrong number in silence."""
    root = frechet.sqrtm_psd

    def watched(a: Tensor) -> Tensor:
        if (a - a.T).abs().max() > 1e-3 * a.abs().max():
            exam.hint = (
                "`sqrtm_psd` was given a matrix that is not symmetric, and it works only for those "
                "that are. A product of two covariances is not. The lesson has one that will do."
            )
        return root(a)

    with mock.patch.object(frechet, "sqrtm_psd", watched):
        try:
            yield
        except ValueError as error:
            exam.expect("symmetric" not in exam.hint, "a distance", f"got the error '{error}'")
            raise


def frechet_distance(frechet: Any, exam: Exam) -> None:
    exam.hint = (
        "Eq. 2: |mu_x - mu_y|^2 + Tr(S_x + S_y - 2 (S_x S_y)^(1/2)), with the rows as samples "
        "and unbiased covariances."
    )
    ordinary = (9, 14, 3, 1), (20, 11, 4, 3)
    for n1, n2, d, scale in (
        *ordinary,
        (30, 8, 5, 1e-4),
        (3, 4, 7, 1),
        (5, 2, 1, 1),
        (2, 2, 3, 50),
    ):
        if (n1, n2, d, scale) not in ordinary:
            exam._edge_cases()
        x, y = (
            exam.randn(n, d, scale=scale) @ exam.randn(d, d) + scale * exam.randn(d)
            for n in (n1, n2)
        )
        what = f"random sets of shapes [{n1}, {d}] and [{n2}, {d}], and scale {scale:g}"
        with _watching_for_asymmetry(frechet, exam):
            distance = exam.call(frechet.frechet_distance, x, y)
        exam.same_float(what, distance, floor=scale**2)
    exam.hint = "It is a small difference of large traces: work in float64, and stop at 0."
    x = (100 * exam.randn(20, 4, scale=10)).round()
    exam.same("a wide set, and the same moved by 0.25", frechet.frechet_distance(x, x + 0.25), 1e-3)
    far = [exam.randn(n, 3).double() + 1e7 for n in (9, 6)]
    exam.same("two float64 sets that lie far from 0", frechet.frechet_distance(*far), 1e-3)
    for n, d in [(2, 3), (5, 20), (50, 8), (9, 2)] * 4:
        own = frechet.frechet_distance(x := exam.randn(n, d), x)
        exam.expect(0 <= own < 1e-4, "0 between a set and itself, and never less", f"got {own:.2g}")
    exam.hint = "Its docstring says what is refused."
    for sets in (x[:1], x), (x, x[:1]):
        exam.refuses("a set of one row", frechet.frechet_distance, *sets)
    exam._on_a_gpu(frechet.frechet_distance, *exam.randn(2, 9, 3))


def noise_floor(frechet: Any, exam: Exam) -> None:
    def floor(x: Tensor, y: Tensor, seed: int, *draws: int) -> float:
        generator = torch.Generator().manual_seed(seed)
        return exam.call(frechet.noise_floor, x, y, *draws, generator=generator)

    exam.hint = (
        "Pool the rows, deal them anew for each draw into sets of the old sizes, and average."
    )
    for n1, n2 in (12, 90), (50, 20):
        x, y = exam.randn(n1, 6), 2 * exam.randn(n2, 6) + 0.3
        exam.same_float(f"sets of {n1} and {n2} rows", floor(x, y, 0, 200), within=0.08)
    for draws in (), (1,), (5,):
        with mock.patch.object(frechet, "frechet_distance", wraps=frechet.frechet_distance) as spy:
            result = floor(x, y, 1, *draws)
        deals, count = [call.args for call in spy.call_args_list], (*draws, 3)[0]
        if not any(deals):  # it computes its distances some other way
            continue
        different = len({deal[0].sum().item() for deal in deals})
        exam.expect(
            different == len(deals) == count, f"{count} different deals", f"got {different}"
        )
        for a, b in deals:
            sizes = sorted([len(a), len(b)])
            exam.expect(sizes == [n2, n1], f"sets of {n2} and {n1} rows", f"got {sizes}")
            rows = [torch.cat(sets)[:, 0].float().sort().values for sets in ((a, b), (x, y))]
            exam.expect(torch.equal(*rows), "each row to be dealt once", "some were not")
        mean = sum(frechet.frechet_distance(a, b) for a, b in deals) / count
        exam.expect(
            abs(result / mean - 1) < 1e-4, f"the deals' mean, {mean:.4g}", f"got {result:.4g}"
        )
    exam._edge_cases("Deal with the generator that you are given.")
    a, b, c = (floor(x, y, seed) for seed in (1, 1, 2))
    exam.expect(a == b != c, "one answer for one seed, and another for another", f"got {a, b, c}")
    unseeded = {frechet.noise_floor(x, y) for _ in range(2)}
    exam.expect(len(unseeded) == 2, "new deals each time without a generator", "got the same")
    exam._on_a_gpu(frechet.noise_floor, x, y)
