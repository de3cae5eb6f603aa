"""Every task, solved another way. A method `A.b` is the function `A_b`."""

import math

import torch
import torch.nn.functional as F


def regression_loss(p, z):
    return 2 * (1 - F.cosine_similarity(p.float(), z.float().detach(), dim=-1))


def ema_update(target, online, tau):
    for name, value in target.named_parameters():
        value.data = tau * value.data + (1 - tau) * online.get_parameter(name).data


def BYOL_loss(self, x1, x2):
    with torch.no_grad():
        z1, z2 = self.target(x1), self.target(x2)
    second = regression_loss(self.predict(x2), z1).mean()
    return second + regression_loss(self.predict(x1), z2).mean()


def nt_xent(z1, z2, temperature=0.1):
    z = torch.stack([z1, z2], dim=1).flatten(0, 1)  # partners side by side
    z = z.float() if z.element_size() < 4 else z
    logits = F.cosine_similarity(z[:, None], z[None], dim=2) / temperature
    rows = torch.arange(len(z), device=z.device)
    return F.cross_entropy(logits - 1e9 * (rows[:, None] == rows), rows ^ 1)


def SimCLR_loss(self, x1, x2):
    z2, z1 = (self.projector(self.encoder(x)) for x in (x2, x1))
    return nt_xent(z2, z1, temperature=self.temperature)


def cyclical_lr(step, cycle_steps, lr0):
    return lr0 * math.cos(math.pi / 2 * (step / cycle_steps % 1)) ** 2


def is_noisy(step, cycle_steps, explore):
    return step % cycle_steps >= explore * cycle_steps


def is_sample(steps_done, cycle_steps):
    return steps_done >= 1 and (steps_done - 1) % cycle_steps == cycle_steps - 1


def CSGHMC_step(self, closure=None):
    loss = None
    if closure is not None:
        with torch.set_grad_enabled(True):
            loss = closure()
    for g in self.param_groups:
        lr = cyclical_lr(g["step"], g["cycle_steps"], g["lr"])
        heat = g["temperature"] * is_noisy(g["step"], g["cycle_steps"], g["explore"])
        for p in (p for p in reversed(g["params"]) if p.grad is not None):
            noise = torch.empty_like(p).normal_(0, math.sqrt(heat * (1 - g["beta"]) * lr / g["n"]))
            v = (
                g["beta"] * self.state[p].get("momentum", 0)
                + lr / 2 * (p.grad + p.data / g["n"])
                + noise
            )
            self.state[p]["momentum"] = v
            p.data -= v
        g["step"] += 1
    return loss


def stratified_folds(labels, k, generator=None):
    if k < 2 or k > len(labels):
        raise ValueError(k)
    folds, dealt = torch.zeros(len(labels), dtype=torch.long), 0
    for label in reversed(labels.unique().tolist()):
        members = (labels == label).nonzero()[:, 0]
        for i in members[torch.rand(len(members), generator=generator).argsort()]:
            folds[i], dealt = dealt % k, dealt + 1
    return folds


def four_pair_loss(p1, p2, z1, z2):
    p, z = F.normalize(p1) + F.normalize(p2), F.normalize(z1) + F.normalize(z2)
    return -(p * z.detach()).sum() / len(p)


def ParaSiam_loss(self, x1, x2):
    z1, z2, total = self.targets(x1), self.targets(x2), 0
    for i, net in enumerate(self.networks):
        others = [j for j in range(self.k) if j != i]
        p1, p2 = (net.predict(torch.vstack([x[j] for j in others])) for x in (x1, x2))
        total += four_pair_loss(p1, p2, z1[i], z2[i])
    return total


def CrossSiam_targets(self, folds):
    with torch.no_grad():
        z = [self.networks[j].target(folds[j]) for j in range(self.k)]
    return [torch.vstack(z[:i] + z[i + 1 :]) for i in range(self.k)]


def marginalize(logits):
    return logits.double().softmax(dim=2).mean(dim=0).log().to(logits.dtype)


def nll(log_probs, y):
    return float(F.nll_loss(log_probs, y))


def reliability(log_probs, y, bins=15):
    confidence, guess = log_probs.exp().max(dim=1)
    found = []
    for b in range(bins):
        inside = (b / bins < confidence) & (confidence <= (b + 1) / bins)
        if inside.any():
            found.append([inside, confidence[inside], (guess == y)[inside]])
    return tuple(torch.stack([row[i].float().mean() for row in found]) for i in range(3))


def ece(log_probs, y, bins=15):
    return float(
        sum(w * abs(c - a) for w, c, a in zip(*reliability(log_probs, y, bins), strict=True))
    )


def entropy(log_probs):
    return torch.special.entr(log_probs.exp()).sum(dim=-1)


def mutual_information(logits):
    members = logits.log_softmax(dim=2)
    return (members.exp() * (members - marginalize(logits))).sum(dim=2).mean(dim=0).relu()


def auroc(score_in, score_out):
    if not (len(score_in) and len(score_out)):
        raise ValueError("no scores")
    return float((score_out[:, None] - score_in).sign().double().mean() + 1) / 2


def sqrtm_psd(a):
    u, s, _ = torch.linalg.svd(a.double())
    return (u @ s.sqrt().diag() @ u.T).to(a.dtype)


def frechet_distance(x, y):
    """Tr (Σx Σy)^½ is the sum of the singular values of the centred, scaled rows' product."""
    if len(x) < 2 or len(y) < 2:
        raise ValueError("too few rows")
    x, y = x.double(), y.double()
    a, b = (torch.linalg.qr((s - s.mean(0)) / math.sqrt(len(s) - 1)).R for s in (x, y))
    traces = a.norm() ** 2 + b.norm() ** 2 - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return abs(float(torch.dist(x.mean(0), y.mean(0)) ** 2 + traces))


def noise_floor(x, y, draws=3, generator=None):
    pool = torch.vstack([y, x])
    deals = torch.rand(draws, len(pool), generator=generator).argsort(dim=1) < len(x)
    return sum(frechet_distance(pool[deal], pool[~deal]) for deal in deals) / draws


def sample(model, sampler, views, cycle_steps=None, steps_done=None, watch=None):
    import copy

    group = sampler.param_groups[0]
    done = group.get("step", 0) if steps_done is None else steps_done
    for pair in views:
        model.train().zero_grad()
        (loss := model.loss(*pair)).backward()
        sampler.step()
        model.after_step()
        done += 1
        if watch is not None:
            watch(loss.detach())
        if done % (cycle_steps or group["cycle_steps"]) == 0:
            yield copy.deepcopy(model.encoder).eval()
