import copy

import pytest
import torch
from helpers import normed_byol

import crosssiam
import csghmc


def advance(sampler, theta, steps, gradient=torch.zeros_like):
    path = []
    for _ in range(steps):
        theta.grad = gradient(theta.detach())
        sampler.step()
        path.append(theta.detach().clone())
    return torch.stack(path)


def test_cyclical_lr_starts_at_lr0_and_restarts_after_a_cycle():
    rates = [csghmc.cyclical_lr(step, 4, 0.2) for step in range(6)]
    assert rates == pytest.approx([0.2, 0.17071, 0.1, 0.02929, 0.2, 0.17071], abs=1e-5)


def test_is_noisy_in_the_last_share_of_every_cycle():
    assert [step for step in range(20) if csghmc.is_noisy(step, 10, 0.8)] == [8, 9, 18, 19]
    assert all(csghmc.is_noisy(step, 4, 0.0) for step in range(8))
    assert not any(csghmc.is_noisy(step, 4, 1.0) for step in range(8))


def test_is_sample_once_at_the_end_of_each_cycle():
    assert [done for done in range(13) if csghmc.is_sample(done, 4)] == [4, 8, 12]


def test_step_keeps_its_momentum_and_adds_the_prior():
    theta = torch.ones(1, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.1, n=1, cycle_steps=1, beta=0.9, temperature=0)
    assert advance(sampler, theta, 2)[:, 0].tolist() == pytest.approx([0.95, 0.8575])


def test_step_divides_the_prior_by_n_and_leaves_the_mean_loss_alone():
    theta = torch.ones(1, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.1, n=10, cycle_steps=1, temperature=0)
    moved = advance(sampler, theta, 1, lambda theta: 2 * theta)
    assert moved.item() == pytest.approx(1 - 0.05 * (2 + 0.1))


def test_step_follows_the_cycle_for_every_parameter_and_skips_those_with_no_gradient():
    thetas = [torch.zeros(1, requires_grad=True) for _ in range(3)]
    sampler = csghmc.CSGHMC(thetas, 0.2, n=10**8, cycle_steps=4, beta=0, temperature=0)
    for expected in (0.1, 0.185355, 0.235355, 0.25, 0.35):
        thetas[0].grad, thetas[2].grad = -torch.ones(1), -torch.ones(1)
        sampler.step()
        assert [t.item() for t in thetas] == pytest.approx([expected, 0, expected], abs=1e-5)


def test_step_adds_noise_only_in_the_sampling_stage_and_adds_it_to_the_momentum():
    theta = torch.zeros(20_000, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 2.0, n=10**4, cycle_steps=2, temperature=0.5, explore=0.5)
    quiet, noisy, coasting = advance(sampler, theta, 3)
    assert not quiet.any(), "noise during exploration"
    assert noisy.var().item() == pytest.approx(0.5 * 0.1 * 1.0 / 10**4, rel=0.05)
    assert torch.allclose(coasting, 1.9 * noisy, rtol=1e-3), "the momentum must carry the noise"


@pytest.mark.parametrize("T, n", [(1, 1), (0.1, 1), (1, 100)])
def test_step_samples_an_exact_gaussian_posterior(T, n):
    theta = torch.zeros(8000, requires_grad=True)  # independent chains; the mean loss is ½(θ − 2)²
    sampler = csghmc.CSGHMC([theta], 0.01, n=n, cycle_steps=1, temperature=T, explore=0)
    last = advance(sampler, theta, 300, lambda theta: theta - 2)[-1]
    assert last.mean().item() == pytest.approx(2 * n / (n + 1), abs=0.04)
    assert last.var().item() == pytest.approx(T / (n + 1), rel=0.08)


@pytest.mark.parametrize("T, n, sigma", [(1, 1, 0.5), (0.1, 4, 0.25), (1, 1, 3), (1, 2, torch.inf)])
def test_a_prior_of_any_scale_gives_its_exact_gaussian_posterior(T, n, sigma):
    theta = torch.zeros(8000, requires_grad=True)  # as above
    sampler = csghmc.CSGHMC([theta], 0.01, n, 1, temperature=T, explore=0, prior_scale=sigma)
    last = advance(sampler, theta, 300, lambda theta: theta - 2)[-1]
    precision = n + 1 / sigma**2
    assert last.mean().item() == pytest.approx(2 * n / precision, abs=0.04)
    assert last.var().item() == pytest.approx(T / precision, rel=0.08)
    assert sampler.temperatures().tolist() == pytest.approx([T, T], rel=0.15)


def test_a_chain_that_was_saved_with_no_scale_for_its_prior_has_the_papers():
    theta = torch.ones(1, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.1, n=1, cycle_steps=1, temperature=0, prior_scale=5)
    saved = sampler.state_dict()
    del saved["param_groups"][0]["prior_scale"]
    sampler.load_state_dict(saved)
    assert advance(sampler, theta, 1).item() == pytest.approx(0.95)


@pytest.mark.parametrize("T, n, beta", [(0.3, 1, 0.9), (1, 50, 0.5)])
def test_both_thermometers_read_T_on_a_gaussian_even_with_a_noisy_gradient(T, n, beta):
    theta = torch.zeros(20_000, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.02, n, cycle_steps=1, beta=beta, temperature=T, explore=0)
    advance(sampler, theta, 400, lambda theta: theta + 0.03 * torch.randn_like(theta))
    assert sampler.temperatures().tolist() == pytest.approx([T, T], rel=0.05)


def test_the_thermometers_use_the_last_steps_rate_and_the_weights_before_it():
    theta = torch.tensor([3.0, 4.0], requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.2, n=2, cycle_steps=2, temperature=0)
    with pytest.raises(ValueError, match="after a step"):
        sampler.temperatures()
    advance(sampler, theta, 1, lambda theta: theta.clone())  # ℓ = 0.1, ∇U = 3 θ, m = −0.15 θ
    kinetic = 1.9 * 0.15**2 * 25 / ((1 - 0.9**2) * 0.1 * 2)
    assert sampler.temperatures().tolist() == pytest.approx([kinetic, 3 * 25 / 2])


def test_step_resumes_from_its_state_dict():
    theta = torch.ones(3, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.1, n=2, cycle_steps=5, temperature=0)
    advance(sampler, theta, 3)
    other = theta.detach().clone().requires_grad_()
    resumed = csghmc.CSGHMC([other], 0.1, n=2, cycle_steps=5, temperature=0)
    resumed.load_state_dict(copy.deepcopy(sampler.state_dict()))
    assert torch.equal(advance(resumed, other, 4), advance(sampler, theta, 4))


def test_a_closure_is_called_with_gradients_on():
    theta = torch.ones(1, requires_grad=True)

    def closure():
        loss = theta.square().sum()
        loss.backward()
        return loss

    assert csghmc.CSGHMC([theta], 0.1, n=1, cycle_steps=4).step(closure) == 1
    assert theta.item() == pytest.approx(1 - 0.05 * 3)


@pytest.mark.parametrize(
    "bad", [{"lr": 0}, {"n": 0}, {"beta": 1}, {"temperature": -1}, {"prior_scale": 0}]
)
def test_arguments_out_of_range_are_refused(bad):
    with pytest.raises(ValueError):
        csghmc.CSGHMC([torch.ones(1)], **{"lr": 0.1, "n": 1, "cycle_steps": 2} | bad)


@pytest.mark.parametrize("n, K", [(2560, 500), (25_600, 5000), (256, 500)])
def test_the_prior_pulls_a_weight_back_by_lr_K_over_4_n_friction_in_a_cycle(n, K):
    """K / n is 50 / 256 in the paper, which gives a tenth."""
    theta = torch.ones(1, dtype=torch.float64, requires_grad=True)
    sampler, theta.grad = csghmc.CSGHMC([theta], 0.2, n, K, temperature=0), torch.zeros_like(theta)
    for _ in range(K):
        sampler.step()
    assert -theta.log().item() == pytest.approx(0.2 * K / (4 * n * 0.1), rel=0.04)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_refused(dtype):
    model = normed_byol().to(dtype)
    model.loss(*torch.randn(2, 8, 4).to(dtype)).backward()
    for step in (model.after_step, csghmc.CSGHMC(model.parameters(), 0.1, 8, 4).step):
        with pytest.raises(ValueError, match="float32"):
            step()


@pytest.mark.parametrize("rule", ["sampler", "sgd"])
def test_a_group_that_is_added_in_mid_cycle_joins_that_cycle(rule):
    first, late = (torch.zeros(1, requires_grad=True) for _ in range(2))
    if rule == "sampler":
        optimizer = csghmc.CSGHMC([first], 0.4, 10**9, 4, beta=0, temperature=0)
    else:
        optimizer = csghmc.CyclicSGD([first], 0.2, 4)
    for k in range(5):
        if k == 3:
            optimizer.add_param_group({"params": [late], "lr": 2 * optimizer.defaults["lr"]})
        first.grad, late.grad = -torch.ones(1), -torch.ones(1)
        optimizer.step()
    assert first.item() == pytest.approx(0.2 + 0.17071 + 0.1 + 0.02929 + 0.2, abs=1e-4)
    assert late.item() == pytest.approx(2 * (0.02929 + 0.2), abs=1e-4)


def test_sample_yields_a_copy_at_each_cycles_end_and_can_go_on_later():
    model, views = normed_byol().eval(), torch.randn(9, 2, 8, 4)
    other, losses = copy.deepcopy(model), []
    whole, parts = (csghmc.CSGHMC(m.parameters(), 0.1, 8, 4, temperature=0) for m in (model, other))
    samples = []
    for encoder in csghmc.sample(model, whole, views, watch=losses.append):
        samples.append(encoder)
        model.eval()  # as a caller who evaluates it would
    assert [int(encoder[1].num_batches_tracked) for encoder in samples] == [8, 16]
    assert len(losses) == 9 and not samples[0].training
    again = [*csghmc.sample(other, parts, views[:3]), *csghmc.sample(other, parts, views[3:])]
    torch.testing.assert_close(*([e.state_dict() for e in found] for found in (samples, again)))


def test_sample_takes_any_optimiser_but_only_the_models_own():
    model, views = normed_byol(), torch.randn(4, 2, 8, 4)
    adam = torch.optim.Adam(model.parameters())
    assert len(list(csghmc.sample(model, adam, views, cycle_steps=2))) == 2
    with pytest.raises(ValueError, match="pass cycle_steps"):
        next(csghmc.sample(model, adam, views))
    with pytest.raises(ValueError, match="would never train"):
        next(csghmc.sample(normed_byol(), adam, views, cycle_steps=2))


def test_sample_speaks_up_when_it_would_not_sample():
    model, views = normed_byol(), torch.randn(8, 2, 8, 4)
    for K, said in (4, "before its noise begins"), (9, "less than a cycle"):
        with pytest.warns(UserWarning, match=said):
            list(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, K), views))
    with pytest.raises(ValueError, match="whole number"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, 2.5), views))
    with pytest.raises(ValueError, match="share weights"):
        crosssiam.CrossSiam([model, model])


def test_weights_that_would_not_train_and_a_diverged_chain_are_told():
    model, views = normed_byol(), torch.randn(5, 2, 8, 4)
    with pytest.raises(ValueError, match="would never train"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.encoder.parameters(), 0.1, 8, 5), views))
    with pytest.raises(ValueError, match="diverged"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 1e38, 8, 5), views))
    (model := normed_byol()).encoder.register_forward_hook(lambda _, x, z: z.detach())
    with pytest.warns(UserWarning, match="no gradient"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, 5), views))


def test_an_option_that_would_be_ignored_is_refused():
    sgd = csghmc.CyclicSGD(normed_byol().parameters(), 0.1, 8)
    torch.optim.lr_scheduler.LinearLR(sgd, 0.1)
    with pytest.raises(ValueError, match="no scheduler"):
        sgd.step()
    for option in "weight_decay", "momentum", "T":
        with pytest.raises(ValueError, match=f"no option {option}"):
            csghmc.CSGHMC([{"params": normed_byol().parameters(), option: 0.1}], 0.1, 8, 4)


def test_the_kinetic_temperature_is_T_where_a_sample_is_taken():
    theta = (0.3**0.5 * torch.randn(20_000)).requires_grad_()  # the prior at T = 0.3
    sampler = csghmc.CSGHMC([theta], 0.002, n=1, cycle_steps=150, temperature=0.3, explore=0)
    advance(sampler, theta, 150)
    assert sampler.temperatures().tolist() == pytest.approx([0.3, 0.3], rel=0.1)


def test_with_no_momentum_a_step_is_sgld():
    theta = torch.linspace(-1, 1, 5).requires_grad_()
    sampler = csghmc.CSGHMC([theta], 0.4, n=10, cycle_steps=1, beta=0, temperature=1, explore=0)
    theta.grad, ell = torch.ones(5), 0.4 / 10
    for seed in range(3):
        torch.manual_seed(seed)
        expected = theta - ell / 2 * (10 * theta.grad + theta) + ell**0.5 * torch.randn(5)  # Eq. 3
        torch.manual_seed(seed)
        sampler.step()
        torch.testing.assert_close(theta, expected)
