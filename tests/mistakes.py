"""Mistakes that the grader must catch. `python tests/mistakes.py` looks for more, in two minutes.

It changes one operator, number, name or call at a time in each assigned function, and lists the
changes that still get full marks. Those should all be harmless, or in checks that are not assigned.
"""

import ast
import copy
import sys
import warnings
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from course.grader.marking import faults_of  # noqa: E402
from course.grader.tasks import TASKS  # noqa: E402

MISTAKES = {  # name -> the task, and how the reference is spoiled
    "no stop-gradient": ("byol.regression_loss", "z.detach()", "z"),
    "a detached direction": ("byol.BYOL.loss", "loss(p2, z2)", "loss(p2.detach(), z2)"),
    "a view ignored": ("crosssiam.four_pair_loss", "for z in (z1, z2)", "for z in (z1, z1)"),
    "targets bypassed": ("crosssiam.ParaSiam.loss", "self.targets(", "ParaSiam.targets(self, "),
    "no normalising": ("byol.regression_loss", "F.normalize(p.to(dtype), dim=-1)", "p"),
    "tau swapped": ("byol.ema_update", "theta, 1 - tau", "theta, tau"),
    "EMA of the online network": ("byol.ema_update", "xi.lerp_(theta,", "theta.lerp_(xi,"),
    "a view predicts itself": ("byol.BYOL.loss", "(x2), self.target(x1)", "(x1), self.target(x2)"),
    "one direction": ("byol.BYOL.loss", "+ regression_loss(p2, z2)", "* 2"),
    "the anchor is a negative": ("simclr.nt_xent", "itself, -torch.inf", "~itself & itself, 0"),
    "times the temperature": ("simclr.nt_xent", "z.T / temperature", "z.T * temperature"),
    "overflow": ("simclr.nt_xent", "logits.logsumexp(dim=1)", "logits.exp().sum(1).log()"),
    "a detached view": (
        "simclr.SimCLR.loss",
        "nt_xent(z1, z2, self",
        "nt_xent(z1, z2.detach(), self",
    ),
    "off by one": (
        "csghmc.cyclical_lr",
        "pi * (step % cycle_steps)",
        "pi * (step % cycle_steps + 1)",
    ),
    "the live encoder": (
        "csghmc.sample",
        "yield copy_of(model.encoder, x1)",
        "yield model.encoder.eval()",
    ),
    "gradients pile up": ("csghmc.sample", "sampler.zero_grad()", "pass"),
    "the target stands still": ("csghmc.sample", "model.after_step()", "pass"),
    "a sample one step late": ("csghmc.sample", "if is_sample(k, K)", "if is_sample(k - 1, K)"),
    "a chain starts again": ("csghmc.sample", "enumerate(views, done + 1)", "enumerate(views, 1)"),
    "noise first": ("csghmc.is_noisy", "cycle_steps >= explore", "cycle_steps < explore"),
    "a sample at step 0": ("csghmc.is_sample", "steps_done > 0 and ", ""),
    "noise outside the root": ("csghmc.CSGHMC.step", "(1 - beta) * ell)", "(1 - beta)) * ell"),
    "no friction in the noise": ("csghmc.CSGHMC.step", "T * (1 - beta) * ell", "T * ell"),
    "an unscaled prior": ("csghmc.CSGHMC.step", "grad + theta /", "grad + n * theta /"),
    "the prior's sign": ("csghmc.CSGHMC.step", "grad + theta /", "grad - theta /"),
    "noise on the weights": ("csghmc.CSGHMC.step", "+ noise  # line 12", "; theta += noise"),
    "lost momentum": ("csghmc.CSGHMC.step", "= m  # for the next", "= 0 * m  # for the next"),
    "unstratified": ("crosssiam.stratified_folds", "[labels[shuffled].argsort(stable=True)]", ""),
    "plus cosine": ("crosssiam.four_pair_loss", "-torch.stack(cosines)", "torch.stack(cosines)"),
    "a mean of networks": ("crosssiam.ParaSiam.loss", "(losses).sum()", "(losses).mean()"),
    "a leak through BatchNorm": (
        "crosssiam.ParaSiam.loss",
        "network.predict(all_but(i, x1))",
        "all_but(i, network.predict(torch.cat([*x1])).chunk(self.k))",
    ),
    "the wrong fold's target": (
        "crosssiam.CrossSiam.targets",
        "zip(self.networks,",
        "zip(self.networks[::-1],",
    ),
    "averaged logits": (
        "ood.marginalize",
        "logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))",
        "logits.mean(dim=0).log_softmax(dim=-1)",
    ),
    "a summed NLL": ("ood.nll", "y].mean()", "y].sum()"),
    "a bin for confidence 1": ("ood.reliability", ".ceil() - 1).clamp(0, bins - 1)", ".floor())"),
    "unweighted bins": (
        "ood.ece",
        "(share * (confidence - correct).abs()).sum()",
        "(confidence - correct).abs().mean()",
    ),
    "0 log 0": ("ood.entropy", ".masked_fill(p == 0, 0)", ""),
    "the mean entropy": (
        "ood.mutual_information",
        "(entropy(marginalize(logits)) - shared)",
        "shared",
    ),
    "ties lost": ("ood.auroc", "below + below_or_tied", "2 * below"),
    "an elementwise root": (
        "frechet.sqrtm_psd",
        "((vectors * roots) @ vectors.T)",
        "a.abs().sqrt()",
    ),
    "a plus in FD": ("frechet.frechet_distance", "- 2 * cross", "+ 2 * cross"),
    "a biased covariance": ("frechet.frechet_distance", ".T.cov()", ".T.cov(correction=0)"),
    "a product of roots": (
        "frechet.frechet_distance",
        "sqrtm_psd(root_x @ sigma_y @ root_x)",
        "root_x @ sqrtm_psd(sigma_y)",
    ),
    "an unmixed floor": (
        "frechet.noise_floor",
        "randperm(len(pooled), generator=generator)",
        "arange(len(pooled))",
    ),
    "no predictor": (
        "crosssiam.ParaSiam.loss",
        "network.predict(",
        "nn.Sequential(network.encoder, network.projector)(",
    ),
    "both targets from one view": (
        "crosssiam.ParaSiam.loss",
        "self.targets(x2)",
        "self.targets(x1)",
    ),
    "the cosine of columns": (
        "crosssiam.four_pair_loss",
        "regression_loss(p, z)",
        "regression_loss(p.T, z.T)",
    ),
    "no shuffle in a class": (
        "crosssiam.stratified_folds",
        "labels[shuffled].argsort(stable=True)]",
        "(labels[shuffled] * n + shuffled).argsort()].roll(int(shuffled[0]))",
    ),
    "the global generator": ("crosssiam.stratified_folds", "n, generator=generator", "n"),
    "k unchecked": ("crosssiam.stratified_folds", "not 2 <= k <= n", "k < 1"),
    "online teachers": (
        "crosssiam.CrossSiam.targets",
        "[network.target(fold) for",
        "[network.projector(network.encoder(fold)) for",
    ),
    "teachers in eval mode": (
        "crosssiam.CrossSiam.targets",
        "[network.target(fold) for",
        "[network.target.eval()(fold) for",
    ),
    "0.1 for the friction": ("csghmc.CSGHMC.step", "T * (1 - beta) * ell", "T * 0.1 * ell"),
    "no closure": ("csghmc.CSGHMC.step", "closure() if closure else None", "None"),
    "uniform noise": (
        "csghmc.CSGHMC.step",
        "torch.randn(m.shape, ",
        "12**0.5 * (torch.rand(m.shape) - 0.5) + 0 * torch.randn(m.shape, ",
    ),
    "one noise for all": (
        "csghmc.CSGHMC.step",
        "torch.randn(m.shape, ",
        "torch.ones_like(m) * torch.randn((), ",
    ),
    "noise at the peak rate": (
        "csghmc.CSGHMC.step",
        "(1 - beta) * ell)",
        '(1 - beta) * group["lr"] / n)',
    ),
    "the default explore": ("csghmc.CSGHMC.step", 'K, group["explore"])', "K, 0.8)"),
    "the first group's beta": (
        "csghmc.CSGHMC.step",
        'group["n"], group["beta"]',
        'group["n"], self.defaults["beta"]',
    ),
    "no restart of the noise": (
        "csghmc.is_noisy",
        "(step % cycle_steps) / cycle_steps >=",
        "step / cycle_steps >=",
    ),
    "compared in half": (
        "byol.regression_loss",
        "torch.promote_types(p.dtype, torch.float32)",
        "torch.bfloat16 if p.element_size() < 4 else p.dtype",
    ),
    "a large epsilon": (
        "byol.regression_loss",
        "p.to(dtype), dim=-1",
        "p.to(dtype), dim=-1, eps=1",
    ),
    "statistics averaged": (
        "byol.ema_update",
        "zip(target.parameters(), online.parameters(), strict=True)",
        "zip(*([v for v in m.state_dict().values() if v.dim()] for m in (target, online)))",
    ),
    "an update inside the loss": (
        "byol.BYOL.loss",
        "        return (regression_loss(p1",
        "        self.after_step()\n        return (regression_loss(p1",
    ),
    "a finite mask": ("simclr.nt_xent", "itself, -torch.inf", "itself, -100"),
    "the default temperature": ("simclr.SimCLR.loss", "z2, self.temperature)", "z2)"),
    "bins ignored": ("ood.ece", "reliability(log_probs, y, bins)", "reliability(log_probs, y)"),
    "bins closed below": ("ood.reliability", ".ceil() - 1)", ".floor())"),
    "a fixed axis": ("ood.entropy", "0)).sum(dim=-1)", "0)).sum(dim=min(1, p.dim() - 1))"),
    "a ridge": ("frechet.sqrtm_psd", "values.clamp(min=0)", "values.clamp(min=1e-10)"),
    "float32": ("frechet.frechet_distance", "    x, y = as_float64(x, y)\n", ""),
    "with replacement": (
        "frechet.noise_floor",
        "torch.randperm(len(pooled), ",
        "torch.randint(len(pooled), pooled.shape[:1], ",
    ),
    "one draw": ("frechet.noise_floor", "    total = 0.0\n", "    total, draws = 0.0, 1\n"),
}

SWAPS = [
    [ast.Add, ast.Sub],
    [ast.Mult, ast.Div, ast.FloorDiv, ast.Mod],
    [ast.Lt, ast.LtE, ast.Gt, ast.GtE],
    [ast.Eq, ast.NotEq],
    [ast.And, ast.Or],
]


def feedback(source, assignment, task):
    exec(source, vars(module := ModuleType(assignment)))
    return " ".join(filter(None, faults_of(module, assignment, task)))


def variants(node, names):
    """Other nodes to put in this one's place."""
    yield from (
        other()
        for kinds in SWAPS
        if type(node) in kinds
        for other in kinds
        if other is not type(node)
    )
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield from (ast.Constant(node.value + change) for change in (1, -1))
    elif isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load):
        yield from (ast.Name(name, ast.Load()) for name in sorted(names - {node.id}))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield from [node.func.value, *node.args[:1]]
        if other := {"mean": "sum", "sum": "mean", "ceil": "floor"}.get(node.func.attr):
            yield ast.Call(
                ast.Attribute(node.func.value, other, ast.Load()), node.args, node.keywords
            )
    elif isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Expr | ast.AugAssign | ast.If | ast.Assign):
        yield ast.Pass()


def mutants(function):
    """Change the function in place, one node at a time. Yields the line as it then reads."""
    names = {
        n.id
        for n in ast.walk(function)
        if isinstance(getattr(n, "ctx", 0), ast.Store) and hasattr(n, "id")
    }
    names |= {argument.arg for argument in function.args.args} - {"self"}
    messages = {id(n) for r in ast.walk(function) if isinstance(r, ast.Raise) for n in ast.walk(r)}
    spared = [function.body[0], *function.decorator_list, function.returns]
    for parent in [node for line in function.body[1:] for node in ast.walk(line)] + [function]:
        for field, value in ast.iter_fields(parent) if id(parent) not in messages else ():
            slots = value if isinstance(value, list) else vars(parent)
            for slot in range(len(value)) if isinstance(value, list) else [field]:
                node, before = slots[slot], ast.unparse(function).splitlines()
                for other in variants(node, names) if node not in spared else ():
                    slots[slot] = copy.deepcopy(other)
                    after = ast.unparse(ast.fix_missing_locations(function)).splitlines()
                    old, new = next(
                        pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]
                    )
                    yield f"{old.strip()}\n      -> {new.strip()}"
                slots[slot] = node


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tried = survived = 0
    for assignment in sys.argv[1:] or TASKS:
        for task in TASKS[assignment]:
            tree = function = ast.parse((ROOT / f"{assignment}.py").read_bytes())
            for name in task.split("."):
                function = next(node for node in function.body if getattr(node, "name", "") == name)
            for change in mutants(function):
                tried += 1
                if not feedback(compile(tree, f"{assignment}.py", "exec"), assignment, task):
                    survived += 1
                    print(f"{task}: {change}", flush=True)
    print(f"{survived} of {tried} changes keep full marks.")
