"""SPEC.md's table of other frameworks, wherever Optax and Keras are installed."""

import os

import numpy as np
import pytest

from tests.conformance.vectors import UPDATES, assert_close, whole_gradient

pytestmark = pytest.mark.slow
optax = pytest.importorskip("optax")
os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
ADAMS = {"adam plain": "Adam", "adam decoupled": "AdamW", "lamb plain": "Lamb"}


class Step:
    """A vector's first update. With `by_row`, each row is an array of its own."""

    def __init__(self, name, by_row=False):
        vector = UPDATES[name]
        self.options, self.count = vector["hyperparameters"], vector["start"]["step"]
        self.expected = np.array(vector["updates"][0]["values"])
        self.new_slots = vector["updates"][0]["slots"]

        def cut(values):
            return np.split(np.array(values, "float32"), 3 if by_row else 1)

        self.values, self.gradient = cut(vector["start"]["values"]), cut(whole_gradient(vector["updates"][0]))
        self.slots = {name: cut(slot) for name, slot in vector["start"]["slots"].items()}

    def in_optax(self, optimizer, **state):
        state = optax.tree_utils.tree_set(optimizer.init(self.values), **state)
        return np.concatenate(
            optax.apply_updates(self.values, optimizer.update(self.gradient, state, self.values)[0])
        )

    def in_keras(self, optimizer, **state):
        variables = [keras.Variable(values) for values in self.values]
        optimizer.build(variables)
        optimizer.iterations.assign(self.count)
        for name, parts in state.items():
            for variable, part in zip(getattr(optimizer, name), parts, strict=True):
                variable.assign(part)
        optimizer.apply(self.gradient, variables)
        return np.concatenate([variable.numpy() for variable in variables])

    def adam_in_optax(self, name):
        h = self.options
        decay = {"weight_decay": h["weight_decay"]} if h["weight_decay"] else {}
        optimizer = getattr(optax, name.lower())(h["lr"], h["beta1"], h["beta2"], h["eps"], **decay)
        return self.in_optax(
            optimizer, mu=self.slots["exp_avg"], nu=self.slots["exp_avg_sq"], count=np.int32(self.count)
        )

    def adam_in_keras(self, name):
        h = self.options
        eps = h["eps"] * (1 if name == "Lamb" else (1 - h["beta2"] ** (self.count + 1)) ** 0.5)
        decay = {"weight_decay": h["weight_decay"]} if h["weight_decay"] else {}
        optimizer = getattr(keras.optimizers, name)(
            h["lr"], beta_1=h["beta1"], beta_2=h["beta2"], epsilon=eps, **decay
        )
        return self.in_keras(
            optimizer, _momentums=self.slots["exp_avg"], _velocities=self.slots["exp_avg_sq"]
        )


@pytest.mark.parametrize("name", ["sgd momentum", "sgd nesterov"])
def test_sgd(name):
    step = Step(name)
    lr, b = step.options["lr"], step.slots["momentum_buffer"]
    options = {"momentum": step.options["momentum"], "nesterov": "nesterov" in name}
    assert_close(step.in_optax(optax.sgd(lr, **options), trace=b), step.expected)
    assert_close(step.in_keras(keras.optimizers.SGD(lr, **options), momentums=[-lr * b[0]]), step.expected)


def test_adagrad_has_eps_inside_the_root():
    step = Step("adagrad plain")
    lr, eps, sums = step.options["lr"], step.options["eps"], step.slots["sum"]
    expected = step.values[0] - lr * step.gradient[0] / np.sqrt(np.array(step.new_slots["sum"]) + eps)
    assert_close(step.in_optax(optax.adagrad(lr, eps=eps), sum_of_squares=sums), expected)
    assert_close(step.in_keras(keras.optimizers.Adagrad(lr, epsilon=eps), _accumulators=sums), expected)


@pytest.mark.parametrize("framework", [Step.adam_in_optax, Step.adam_in_keras])
@pytest.mark.parametrize("name", ADAMS)
def test_adam_and_lamb(name, framework):
    step = Step(name, by_row=True)
    assert_close(framework(step, ADAMS[name]), step.expected)
    assert np.allclose(framework(Step(name), ADAMS[name]), step.expected, atol=1e-4) == ("lamb" not in name)


def test_keras_decays_outside_the_ratio_of_lamb():
    step = Step("lamb decoupled", by_row=True)
    assert_close(step.adam_in_optax("Lamb"), step.expected)
    assert not np.allclose(step.adam_in_keras("Lamb"), step.expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "optimizer"), [("adam", "AdamW"), ("lamb", "Lamb")])
def test_a_fused_update_agrees_only_on_the_rows_of_the_batch(kind, optimizer):
    step = Step(f"{kind} decoupled fused", by_row=True)
    found = step.adam_in_optax(optimizer)
    assert_close(found[[0, 2]], step.expected[[0, 2]])
    assert not np.allclose(found[1], step.expected[1], atol=1e-4)
