"""Small optimizers that keep state in the ways that public ones do. All act element by element."""

import collections
import enum
from typing import NamedTuple

import torch


class Elementwise(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            self.begin(group)
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * self.update(p, self.state[p], group)

    def begin(self, group):
        pass


def momentum(state, name, grad, decay=0.9):
    return state.setdefault(name, torch.zeros_like(grad)).mul_(decay).add_(grad)


class CountsInState(Elementwise):
    def begin(self, group):
        self.state["k"] = self.state.get("k", torch.zeros(1, dtype=torch.int64)) + 1

    def update(self, p, state, group):
        return momentum(state, "velocity", p.grad) / self.state["k"].item()


class CountsInGroups(Elementwise):
    def begin(self, group):
        group["k"] = group.get("k", 0) + 1
        group.setdefault("total", torch.ones(1)).add_(group["k"] / 7)

    def update(self, p, state, group):
        return p.grad * (group["k"] / group["total"].item())


class SharesACounter(Elementwise):
    def begin(self, group):
        counter = self.state[group["params"][0]].setdefault("count", torch.zeros(())).add_(1)
        for p in group["params"]:
            self.state[p].setdefault("count", counter)

    def update(self, p, state, group):
        return p.grad / state["count"].item()


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Pair(NamedTuple):
    fast: torch.Tensor
    slow: torch.Tensor


class Nests(Elementwise):
    def update(self, p, state, group):
        if not state:
            state["by_beta"], state["last"] = {}, collections.deque([torch.zeros_like(p)], maxlen=2)
            state["pair"] = Pair(torch.zeros_like(p), torch.zeros_like(p))
            state |= {"phase": Phase.EARLY, "type": p.dtype, "seen": collections.defaultdict(int)}
        state["seen"][len(state["last"])] += 1
        state["last"].append(p.grad.to(state["type"], copy=True))
        state["phase"] = Phase.LATE if state["seen"][2] > 2 else state["phase"]
        total = sum(momentum(state["by_beta"], beta, p.grad, beta) for beta in (0.5, 0.9))
        return (total + state["last"][0] + state["pair"].slow.add_(p.grad)) / state["phase"].value


class KeepsOtherTypes(Elementwise):
    def update(self, p, state, group):
        state.setdefault("step", torch.tensor(2.0**24, dtype=torch.float64)).add_(1)
        hits = state.setdefault("hits", torch.zeros_like(p, dtype=torch.int16)).add_((p.grad != 0).short())
        return (
            momentum(state, "wide", p.grad.double()).to(p.dtype) / (1 + hits) * (1 + state["step"].item() % 2)
        )


class Packs(Elementwise):
    """Its state dict has another form than its state."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, lr)
        self.calls = 0

    def begin(self, group):
        self.calls += 1

    def update(self, p, state, group):
        return momentum(state, "velocity", p.grad) / self.calls

    def state_dict(self):
        plain = super().state_dict()
        plain["state"] = {n: {"negated": -each["velocity"]} for n, each in plain["state"].items() if each}
        return {"calls": self.calls, "torch": plain}

    def load_state_dict(self, saved):
        state = {n: {"velocity": -each["negated"]} for n, each in saved["torch"]["state"].items()}
        super().load_state_dict(saved["torch"] | {"state": state})
        self.calls = saved["calls"]


class Lookahead(torch.optim.Optimizer):
    """A wrapper with weights of its own, which it saves by position."""

    def __init__(self, parameters, lr=0.1):
        self.inner = torch.optim.Adam(parameters, lr=lr)
        self.param_groups, self.defaults, self.calls = self.inner.param_groups, self.inner.defaults, 0
        self.state = {p: {"slow": p.detach().clone()} for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.calls += 1
        for p, state in self.state.items() if self.calls % 3 == 0 else ():
            p.copy_(state["slow"].lerp_(p, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {
            "inner": self.inner.state_dict(),
            "slow": [s["slow"] for s in self.state.values()],
            "calls": self.calls,
        }

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.param_groups, self.calls = self.inner.param_groups, saved["calls"]
        for state, slow in zip(self.state.values(), saved["slow"], strict=True):
            state["slow"] = slow.clone()


def hooked(parameters, lr=0.1):
    """Adam, with a count that only its hooks carry."""
    optimizer = torch.optim.Adam(parameters, lr=lr)
    optimizer.calls = 0

    def count(each, *_):
        each.calls += 1
        for group in each.param_groups:
            group["eps"] = 0.1 / each.calls

    optimizer.register_step_pre_hook(count)
    optimizer.register_state_dict_post_hook(lambda each, out: out.update(calls=each.calls))
    optimizer.register_load_state_dict_pre_hook(
        lambda each, saved: setattr(each, "calls", saved.pop("calls"))
    )
    return optimizer


UNUSUAL = [CountsInState, CountsInGroups, SharesACounter, Nests, KeepsOtherTypes, Packs, Lookahead, hooked]
