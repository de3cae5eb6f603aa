"""The commonest mistakes, and what the grader says of each. A student's copy lacks this file.

Each is a small change to the reference. The grader runs it, and notes which wrong values it gives.
A student's function that gives those same values is then told the cause, however it is written.
A cause follows the words "That is what happens if", and never gives the line that would mend it.
"""

from typing import NamedTuple


class Mistake(NamedTuple):
    task: str
    right: str  # a piece of the reference
    wrong: str  # what replaces it
    cause: str = ""  # empty if the check itself says what it saw


MISTAKES = {
    "no stop-gradient": Mistake(
        "byol.regression_loss",
        "z.detach()",
        "z",
        "a gradient flows into z. The loss may read z, but must treat it as a constant: see "
        "`detach` in the lesson",
    ),
    "no normalising": Mistake(
        "byol.regression_loss",
        "F.normalize(p.to(dtype), dim=-1)",
        "p",
        "p keeps its length. Both rows must be scaled to length 1",
    ),
    "compared in half": Mistake(
        "byol.regression_loss",
        "torch.promote_types(p.dtype, torch.float32)",
        "torch.bfloat16 if p.element_size() < 4 else p.dtype",
        "half-precision rows are compared as they are, without converting them to float32",
    ),
    "a large epsilon": Mistake(
        "byol.regression_loss",
        "p.to(dtype), dim=-1",
        "p.to(dtype), dim=-1, eps=1",
        "short rows are not scaled to length 1, because the guard against a length of 0 is too "
        "large",
    ),
    "a mean of rows": Mistake(
        "byol.regression_loss",
        "(p * z).sum(dim=-1)",
        "(p * z).mean(dim=-1)",
        "the dot product is a mean over the coordinates, and not their sum",
    ),
    "no constant": Mistake(
        "byol.regression_loss",
        "2 - 2 * (p * z)",
        "-2 * (p * z)",
        "the constant is missing. Two rows that point the same way should give 0",
    ),
    "normalised columns": Mistake(
        "byol.regression_loss",
        "dim=-1)\n    z = F.normalize(z.detach().to(dtype), dim=-1)",
        "dim=0)\n    z = F.normalize(z.detach().to(dtype), dim=0)",
        "the columns are scaled to length 1. Each image is a row",
    ),
    "tau swapped": Mistake(
        "byol.ema_update",
        "theta, 1 - tau",
        "theta, tau",
        "tau and 1 - tau have changed places. At tau = 0.9, the target should keep 90% of its "
        "old value",
    ),
    "EMA of the online network": Mistake("byol.ema_update", "xi.lerp_(theta,", "theta.lerp_(xi,"),
    "statistics averaged": Mistake(
        "byol.ema_update",
        "zip(target.parameters(), online.parameters(), strict=True)",
        "zip(*([v for v in m.state_dict().values() if v.dim()] for m in (target, online)))",
        "BatchNorm's running statistics are averaged too. They are in the state dict, but are "
        "no parameters",
    ),
    "a new target tensor": Mistake(
        "byol.ema_update", "xi.lerp_(theta, 1 - tau)", "xi = xi.lerp(theta, 1 - tau)"
    ),
    "a detached direction": Mistake(
        "byol.BYOL.loss",
        "loss(p2, z2)",
        "loss(p2.detach(), z2)",
        "one of the two predictions is cut off from the gradient. Only the targets should be",
    ),
    "a view predicts itself": Mistake(
        "byol.BYOL.loss",
        "(x2), self.target(x1)",
        "(x1), self.target(x2)",
        "each prediction meets the target of its own view, and not that of the other view",
    ),
    "one direction": Mistake(
        "byol.BYOL.loss",
        "+ regression_loss(p2, z2)",
        "* 2",
        "only the first view predicts, and is counted twice. The second must take its turn too",
    ),
    "an update inside the loss": Mistake(
        "byol.BYOL.loss",
        "        return (regression_loss(p1",
        "        self.after_step()\n        return (regression_loss(p1",
        "the loss moves the target. That is the job of `after_step`",
    ),
    "half of the loss": Mistake(
        "byol.BYOL.loss",
        "z2)).mean()",
        "z2)).mean() / 2",
        "the two directions are averaged, and not added",
    ),
    "a summed batch": Mistake(
        "byol.BYOL.loss",
        "z2)).mean()",
        "z2)).sum()",
        "the images' losses are added, and not averaged",
    ),
    "the anchor is a negative": Mistake(
        "simclr.nt_xent",
        "itself, -torch.inf",
        "~itself & itself, 0",
        "each anchor is among its own negatives. Its cosine with itself must have no part in "
        "the sum",
    ),
    "times the temperature": Mistake(
        "simclr.nt_xent",
        "z.T / temperature",
        "z.T * temperature",
        "the cosines are multiplied by the temperature, and not divided by it",
    ),
    "overflow": Mistake(
        "simclr.nt_xent",
        "logits.logsumexp(dim=1)",
        "logits.exp().sum(1).log()",
        "exp is taken of a large number, which overflows. The lesson shows how to add in logs",
    ),
    "a finite mask": Mistake(
        "simclr.nt_xent",
        "itself, -torch.inf",
        "itself, -100",
        "the anchor's own score is only made small. At a low t it still counts, unless it is -inf",
    ),
    "dot products": Mistake(
        "simclr.nt_xent",
        "F.normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=1)",
        "z.float()",
        "the rows keep their lengths, so the scores are dot products, and not cosines",
    ),
    "unit columns": Mistake(
        "simclr.nt_xent",
        "torch.float32)), dim=1)",
        "torch.float32)), dim=0)",
        "the columns are scaled to length 1. Each view is a row",
    ),
    "a mask of zero": Mistake(
        "simclr.nt_xent",
        "itself, -torch.inf",
        "itself, 0",
        "the anchor's own score is set to 0. But exp(0) is 1, so it still counts in the sum",
    ),
    "no positive in the sum": Mistake(
        "simclr.nt_xent",
        "logits.logsumexp(dim=1)",
        "logits.masked_fill(itself.roll(n, 1), -1e9).logsumexp(dim=1)",
        "the positive is left out of the sum, as in the CrossSiam paper. Only the anchor should be",
    ),
    "half of the anchors": Mistake(
        "simclr.nt_xent",
        "losses.mean()",
        "losses[:n].mean()",
        "only the first views are anchors. The second views must take their turn too",
    ),
    "summed anchors": Mistake(
        "simclr.nt_xent",
        "losses.mean()",
        "losses.sum()",
        "the anchors' losses are added, and not averaged",
    ),
    "neighbours as positives": Mistake(
        "simclr.nt_xent",
        "torch.cat([logits.diagonal(n), logits.diagonal(-n)])",
        "logits[torch.arange(2 * n), torch.arange(2 * n) ^ 1]",
        "neighbouring rows are taken for partners. When the views are stacked, a partner lies N"
        " rows away",
    ),
    "two softmaxes": Mistake(
        "simclr.nt_xent",
        "-torch.inf)  # k",
        "-torch.inf).softmax(dim=1)  # k",
        "the softmax is taken twice. `F.cross_entropy` takes it itself, and wants the raw scores",
    ),
    "no temperature": Mistake(
        "simclr.nt_xent", "z.T / temperature", "z.T", "the temperature is never used"
    ),
    "a detached view": Mistake(
        "simclr.SimCLR.loss",
        "nt_xent(z1, z2, self",
        "nt_xent(z1, z2.detach(), self",
        "no gradient flows through the second view. Unlike BYOL, SimCLR learns through both",
    ),
    "the default temperature": Mistake(
        "simclr.SimCLR.loss",
        "z2, self.temperature)",
        "z2)",
        "the model's own temperature is not passed on to `nt_xent`",
    ),
    "no projector": Mistake(
        "simclr.SimCLR.loss",
        "self.projector(self.encoder(",
        "(self.encoder(",
        "the loss acts on the encoder's features, and skips the projector",
    ),
    "averaged logits": Mistake(
        "ood.marginalize",
        "logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))",
        "logits.mean(dim=0).log_softmax(dim=-1)",
        "the members' logits are averaged, and not their probabilities",
    ),
    "probabilities for logs": Mistake(
        "ood.marginalize",
        "logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))",
        "logits.softmax(dim=-1).mean(dim=0)",
        "it gives the mean probabilities, and not their log",
    ),
    "a sum of members": Mistake(
        "ood.marginalize",
        " - math.log(len(logits))",
        "",
        "the members' probabilities are added, and not averaged",
    ),
    "an underflow": Mistake(
        "ood.marginalize",
        "logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))",
        "logits.softmax(dim=-1).mean(dim=0).log()",
        "a tiny probability is rounded to 0 before its log is taken. The lesson shows how to "
        "stay in logs",
    ),
    "a summed NLL": Mistake(
        "ood.nll", "y].mean()", "y].sum()", "the images' losses are added, and not averaged"
    ),
    "a bin for confidence 1": Mistake(
        "ood.reliability", ".ceil() - 1).clamp(0, bins - 1)", ".floor())"
    ),
    "bins closed below": Mistake(
        "ood.reliability",
        ".ceil() - 1)",
        ".floor())",
        "a confidence that lies on an edge goes into the upper bin. It belongs to the lower one",
    ),
    "unweighted bins": Mistake(
        "ood.ece",
        "(share * (confidence - correct).abs()).sum()",
        "(confidence - correct).abs().mean()",
        "all bins count alike, however few images they hold",
    ),
    "bins ignored": Mistake(
        "ood.ece",
        "reliability(log_probs, y, bins)",
        "reliability(log_probs, y)",
        "the argument `bins` is not passed on",
    ),
    "0 log 0": Mistake(
        "ood.entropy",
        ".masked_fill(p == 0, 0)",
        "",
        "a probability of 0 is multiplied by its log, which is -inf. That term should count as 0",
    ),
    "a fixed axis": Mistake("ood.entropy", "0)).sum(dim=-1)", "0)).sum(dim=min(1, p.dim() - 1))"),
    "the mean entropy": Mistake(
        "ood.mutual_information",
        "(entropy(marginalize(logits)) - shared)",
        "shared",
        "it gives the members' mean entropy, which is only the part to take away",
    ),
    "ties lost": Mistake(
        "ood.auroc",
        "below + below_or_tied",
        "2 * below",
        "a tie counts for nothing, where it should count half",
    ),
    "sides swapped": Mistake(
        "ood.auroc",
        "(below + below_or_tied).sum().item()",
        "(2 * len(ranked) - below - below_or_tied).sum().item()",
        "the two sides are swapped. It is the foreign image that should score higher",
    ),
    "off by one": Mistake(
        "csghmc.cyclical_lr",
        "pi * (step % cycle_steps)",
        "pi * (step % cycle_steps + 1)",
        "the schedule is one step ahead. Step 0 should have the whole rate",
    ),
    "no restart": Mistake(
        "csghmc.cyclical_lr",
        "pi * (step % cycle_steps)",
        "pi * step",
        "the step is not counted within its cycle, so the rate climbs back slowly and never "
        "restarts",
    ),
    "a whole cosine": Mistake(
        "csghmc.cyclical_lr",
        "math.pi * (step",
        "2 * math.pi * (step",
        "a cycle runs through a whole cosine. It should fall through only half of one",
    ),
    "noise first": Mistake(
        "csghmc.is_noisy",
        "cycle_steps >= explore",
        "cycle_steps < explore",
        "the comparison is the wrong way round. A cycle explores first, and has its noise last",
    ),
    "no restart of the noise": Mistake(
        "csghmc.is_noisy",
        "(step % cycle_steps) / cycle_steps >=",
        "step / cycle_steps >=",
        "only the first cycle has a part without noise. The step must be counted within its cycle",
    ),
    "noise one step late": Mistake(
        "csghmc.is_noisy",
        ">= explore",
        "> explore",
        "the step that lies exactly at `explore` has no noise. It is the first that should",
    ),
    "a sample at step 0": Mistake(
        "csghmc.is_sample",
        "steps_done > 0 and ",
        "",
        "step 0 counts as the end of a cycle, although nothing has been trained yet",
    ),
    "a sample a step early": Mistake(
        "csghmc.is_sample",
        "steps_done > 0 and steps_done %",
        "(steps_done + 1) %",
        "1 is added to `steps_done`, which already counts the step that has just been taken",
    ),
    "noise outside the root": Mistake(
        "csghmc.CSGHMC.step",
        "(1 - beta) * ell)",
        "(1 - beta)) * ell",
        "the step size stands outside the noise's square root, as the paper misprints it",
    ),
    "no friction in the noise": Mistake(
        "csghmc.CSGHMC.step",
        "T * (1 - beta) * ell",
        "T * ell",
        "the noise lacks its factor for the friction, 1 - beta",
    ),
    "no temperature in the noise": Mistake(
        "csghmc.CSGHMC.step",
        "T * (1 - beta) * ell",
        "(1 - beta) * ell",
        "the noise ignores the group's temperature",
    ),
    "an unscaled prior": Mistake(
        "csghmc.CSGHMC.step",
        "grad + theta /",
        "grad + n * theta /",
        "the prior's gradient is multiplied by n too. Only the mean loss's gradient should be",
    ),
    "the prior's sign": Mistake(
        "csghmc.CSGHMC.step",
        "grad + theta /",
        "grad - theta /",
        "the prior pushes the weights away from 0. It should pull them towards it",
    ),
    "noise on the weights": Mistake(
        "csghmc.CSGHMC.step",
        "+ noise  # line 12",
        "; theta += noise",
        "the noise is added to the weights. It belongs in the momentum, which carries it on",
    ),
    "lost momentum": Mistake(
        "csghmc.CSGHMC.step",
        "= m  # for the next",
        "= 0 * m  # for the next",
        "every step starts from a momentum of 0. Is the new momentum stored for the next step?",
    ),
    "0.1 for the friction": Mistake(
        "csghmc.CSGHMC.step",
        "T * (1 - beta) * ell",
        "T * 0.1 * ell",
        "the noise's friction is fixed at 0.1, whatever the group's beta is",
    ),
    "no closure": Mistake("csghmc.CSGHMC.step", "closure() if closure else None", "None"),
    "uniform noise": Mistake(
        "csghmc.CSGHMC.step",
        "torch.randn(m.shape, ",
        "12**0.5 * (torch.rand(m.shape) - 0.5) + 0 * torch.randn(m.shape, ",
    ),
    "one noise for all": Mistake(
        "csghmc.CSGHMC.step", "torch.randn(m.shape, ", "torch.ones_like(m) * torch.randn((), "
    ),
    "noise at the peak rate": Mistake(
        "csghmc.CSGHMC.step",
        "(1 - beta) * ell)",
        '(1 - beta) * group["lr"] / n)',
        "the noise uses the cycle's first step size, and not the current one",
    ),
    "the default explore": Mistake(
        "csghmc.CSGHMC.step",
        'K, group["explore"])',
        "K, 0.8)",
        "the noise begins at 0.8 of a cycle, whatever the group's `explore` is",
    ),
    "the first group's beta": Mistake(
        "csghmc.CSGHMC.step", 'group["n"], group["beta"]', 'group["n"], self.defaults["beta"]'
    ),
    "a new weight tensor": Mistake("csghmc.CSGHMC.step", "theta += m", "theta = theta + m"),
    "a momentum that is never stored": Mistake(
        "csghmc.CSGHMC.step",
        'self.state[theta]["momentum"] = m',
        "pass",
        "every step starts from a momentum of 0. Is the new momentum stored for the next step?",
    ),
    "a closure without gradients": Mistake(
        "csghmc.CSGHMC.step", "with torch.enable_grad():", "if True:"
    ),
    "a step that is not counted": Mistake(
        "csghmc.CSGHMC.step",
        'group["step"] += 1',
        "pass",
        "the group's \"step\" never rises, so every step is the cycle's first",
    ),
    "a count for each tensor": Mistake(
        "csghmc.CSGHMC.step",
        '            group["step"] += 1',
        '                group["step"] += 1',
        'the group\'s "step" rises once for each of its tensors, and not once in all',
    ),
    "a rate that is not divided": Mistake(
        "csghmc.CSGHMC.step",
        'group["lr"]) / n',
        'group["lr"])',
        "the step size is not divided by n",
    ),
    "a gradient without n": Mistake(
        "csghmc.CSGHMC.step",
        "grad_U = n * theta.grad",
        "grad_U = theta.grad",
        "`.grad` is taken as it is. It is the gradient of the mean loss, and U has n times that",
    ),
    "no prior": Mistake(
        "csghmc.CSGHMC.step", " + theta / sigma**2", "", "the prior's gradient is missing"
    ),
    "a whole step": Mistake(
        "csghmc.CSGHMC.step",
        "ell / 2 * grad_U",
        "ell * grad_U",
        "the gradient is multiplied by the whole step size, and not by half of it",
    ),
    "the old momentum": Mistake(
        "csghmc.CSGHMC.step",
        "theta += m",
        "theta += self.momentum_of(theta)",
        "the weights move by the momentum of the step before, and not by the new one",
    ),
    "noise in every step": Mistake(
        "csghmc.CSGHMC.step",
        ' and is_noisy(k, K, group["explore"])',
        "",
        "every step has noise, even while the cycle explores",
    ),
    "no root": Mistake(
        "csghmc.CSGHMC.step",
        "math.sqrt(T * (1 - beta) * ell)",
        "(T * (1 - beta) * ell)",
        "the noise is multiplied by its variance, and not by the root of that",
    ),
    "the live encoder": Mistake(
        "csghmc.sample", "yield copy_of(model.encoder, x1)", "yield model.encoder.eval()"
    ),
    "gradients pile up": Mistake(
        "csghmc.sample",
        "sampler.zero_grad()",
        "pass",
        "the gradients are never cleared. `backward` adds to what the last step has left",
    ),
    "the target stands still": Mistake(
        "csghmc.sample",
        "model.after_step()",
        "pass",
        "the model is never told that a step is over, so BYOL's target would not move",
    ),
    "a sample one step late": Mistake(
        "csghmc.sample",
        "if is_sample(k, K)",
        "if is_sample(k - 1, K)",
        "each sample is taken one step after its cycle has ended",
    ),
    "a chain starts again": Mistake(
        "csghmc.sample",
        "enumerate(views, done + 1)",
        "enumerate(views, 1)",
        "the steps are counted from 0, although the chain has taken some already",
    ),
    "no copy": Mistake("csghmc.sample", "yield copy_of(model.encoder, x1)", "yield model.encoder"),
    "a copy that still trains": Mistake(
        "csghmc.sample", "yield copy_of(model.encoder, x1)", "yield copy.deepcopy(model.encoder)"
    ),
    "the model in eval mode": Mistake(
        "csghmc.sample",
        "views = guarded(views, model, sampler, K, done)",
        "pass",
        "the model is never put in training mode. It may come to you in eval mode",
    ),
    "a count from 0": Mistake(
        "csghmc.sample",
        "enumerate(views, done + 1)",
        "enumerate(views, done)",
        "each sample is taken one step after its cycle has ended",
    ),
    "a target that moves too soon": Mistake(
        "csghmc.sample",
        "        sampler.step()  # lines 9-16",
        "        model.after_step(), sampler.step()\n        if is_sample(k, K):\n            "
        "yield copy_of(model.encoder, x1)\n        continue  #",
        "`after_step` is called before the sampler's step, and not after it",
    ),
    "an elementwise root": Mistake(
        "frechet.sqrtm_psd",
        "((vectors * roots) @ vectors.T)",
        "a.abs().sqrt()",
        "the root is taken of each entry. A matrix's root comes from its eigenvalues",
    ),
    "a ridge": Mistake(
        "frechet.sqrtm_psd",
        "values.clamp(min=0)",
        "values.clamp(min=1e-10)",
        "small eigenvalues are raised above 0. Raise only the negative ones, and only to 0",
    ),
    "vectors as rows": Mistake(
        "frechet.sqrtm_psd",
        "(vectors * roots) @ vectors.T",
        "(vectors.T * roots) @ vectors",
        "the eigenvectors are taken for rows. `eigh` gives them as columns",
    ),
    "a negative eigenvalue": Mistake(
        "frechet.sqrtm_psd",
        "values.clamp(min=0).sqrt()",
        "values.sqrt()",
        "the root is taken of an eigenvalue that rounding has left just below 0",
    ),
    "an asymmetric product": Mistake(
        "frechet.frechet_distance", "root_x @ sigma_y @ root_x", "sigma_x @ sigma_y"
    ),
    "a plus in FD": Mistake(
        "frechet.frechet_distance",
        "- 2 * cross",
        "+ 2 * cross",
        "the root's term is added, as the paper misprints it",
    ),
    "a biased covariance": Mistake(
        "frechet.frechet_distance",
        ".T.cov()",
        ".T.cov(correction=0)",
        "the covariances divide by n, and not by n - 1",
    ),
    "a product of roots": Mistake(
        "frechet.frechet_distance",
        "sqrtm_psd(root_x @ sigma_y @ root_x)",
        "root_x @ sqrtm_psd(sigma_y)",
        "each covariance's root is taken by itself. For matrices, that is not the root of their"
        " product",
    ),
    "float32": Mistake(
        "frechet.frechet_distance",
        "    x, y = as_float64(x, y)\n",
        "",
        "the sets stay in float32, where the large traces round the answer away",
    ),
    "an unsquared mean": Mistake(
        "frechet.frechet_distance",
        ".square().sum()\n",
        ".norm()\n",
        "the distance between the means is not squared",
    ),
    "an unmixed floor": Mistake(
        "frechet.noise_floor",
        "randperm(len(pooled), generator=generator)",
        "arange(len(pooled))",
        "the pooled rows are never shuffled, so each deal gives back the two sets",
    ),
    "with replacement": Mistake(
        "frechet.noise_floor",
        "torch.randperm(len(pooled), ",
        "torch.randint(len(pooled), pooled.shape[:1], ",
    ),
    "one draw": Mistake("frechet.noise_floor", "    total = 0.0\n", "    total, draws = 0.0, 1\n"),
    "unstratified": Mistake(
        "crosssiam.stratified_folds", "[labels[shuffled].argsort(stable=True)]", ""
    ),
    "no shuffle in a class": Mistake(
        "crosssiam.stratified_folds",
        "shuffled[labels[shuffled].argsort(stable=True)]",
        "labels.argsort(stable=True)",
    ),
    "the global generator": Mistake("crosssiam.stratified_folds", "n, generator=generator", "n"),
    "k unchecked": Mistake("crosssiam.stratified_folds", "not 2 <= k <= n", "k < 1"),
    "each class from fold 0": Mistake(
        "crosssiam.stratified_folds",
        "torch.arange(n, device=labels.device) % k",
        "(torch.arange(n) - torch.searchsorted(labels[by_class], labels[by_class])) % k",
    ),
    "a view ignored": Mistake(
        "crosssiam.four_pair_loss",
        "for z in (z1, z2)",
        "for z in (z1, z1)",
        "both predictions meet only the first view's target, so z2 is never used",
    ),
    "plus cosine": Mistake(
        "crosssiam.four_pair_loss",
        "-torch.stack(cosines)",
        "torch.stack(cosines)",
        "the sign is the paper's. We minimise this loss, so agreement must make it lower",
    ),
    "the cosine of columns": Mistake(
        "crosssiam.four_pair_loss",
        "regression_loss(p, z)",
        "regression_loss(p.T, z.T)",
        "the cosines run down the columns. Each image is a row",
    ),
    "two pairs": Mistake(
        "crosssiam.four_pair_loss",
        "for p in (p1, p2) for z in (z1, z2)",
        "for p, z in ((p1, z2), (p2, z1))",
        "only BYOL's two crossed pairs are counted. Each view must also meet its own target",
    ),
    "a mean of four": Mistake(
        "crosssiam.four_pair_loss",
        "cosines).sum(dim=0)",
        "cosines).mean(dim=0)",
        "the four cosines are averaged, and not added",
    ),
    "distances for cosines": Mistake(
        "crosssiam.four_pair_loss",
        "1 - regression_loss(p, z) / 2 for",
        "-regression_loss(p, z) for",
        "`regression_loss` is taken as it is. It gives 2 - 2 cos, and this loss needs the "
        "cosine itself",
    ),
    "targets that learn": Mistake(
        "crosssiam.four_pair_loss",
        "1 - regression_loss(p, z) / 2 for",
        "F.cosine_similarity(p, z) for",
        "a gradient flows into the targets. They must count as constants",
    ),
    "targets bypassed": Mistake(
        "crosssiam.ParaSiam.loss",
        "self.targets(",
        "ParaSiam.targets(self, ",
        "the loss works out its own targets. It must ask the method `targets`, which a subclass"
        " replaces",
    ),
    "a mean of networks": Mistake(
        "crosssiam.ParaSiam.loss",
        "(losses).sum()",
        "(losses).mean()",
        "the networks' losses are averaged, and not added",
    ),
    "a leak through BatchNorm": Mistake(
        "crosssiam.ParaSiam.loss",
        "network.predict(all_but(i, x1))",
        "all_but(i, network.predict(torch.cat([*x1])).chunk(self.k))",
    ),
    "no predictor": Mistake(
        "crosssiam.ParaSiam.loss",
        "network.predict(",
        "nn.Sequential(network.encoder, network.projector)(",
        "the online network stops at its projector, and skips the predictor",
    ),
    "both targets from one view": Mistake(
        "crosssiam.ParaSiam.loss",
        "self.targets(x2)",
        "self.targets(x1)",
        "both targets are computed from the first view",
    ),
    "the wrong fold's target": Mistake(
        "crosssiam.CrossSiam.targets",
        "zip(self.networks,",
        "zip(self.networks[::-1],",
        "each fold goes through another fold's target network. Fold l belongs to target l",
    ),
    "every fold through each target": Mistake(
        "crosssiam.CrossSiam.targets",
        "[network.target(fold) for network, fold in zip(self.networks, folds, strict=True)]",
        "[n.target(torch.cat([*folds])).chunk(self.k)[i] for i, n in enumerate(self.networks)]",
    ),
    "online teachers": Mistake(
        "crosssiam.CrossSiam.targets",
        "[network.target(fold) for",
        "[network.projector(network.encoder(fold)) for",
        "the online networks give the answers, and not their targets",
    ),
    "teachers in eval mode": Mistake(
        "crosssiam.CrossSiam.targets",
        "[network.target(fold) for",
        "[network.target.eval()(fold) for",
        "the targets are put in eval mode. Leave their mode as it is",
    ),
    "its own fold": Mistake(
        "crosssiam.CrossSiam.targets",
        "[all_but(i, z) for i in range(self.k)]",
        "z",
        "network i gets the answers for fold i. It trains on all the other folds, and needs theirs",
    ),
    "its own teacher": Mistake(
        "crosssiam.CrossSiam.targets",
        "[all_but(i, z) for i in range(self.k)]",
        "super().targets(folds)",
        "each network is taught by its own target, as in ParaSiam",
    ),
}
