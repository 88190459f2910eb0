from popart.array import sign
from popart.plugin import Hyper, Step, hookimpl, optimizer

POPART_API_VERSION = 1


@optimizer("SignSGD")
def sign_sgd(step: Step, *, learning_rate: Hyper) -> None:
    step.assign(step.weight, step.weight - learning_rate * sign(step.grad), op_type="SignUpdate")


@hookimpl
def popart_optimizers():
    return [sign_sgd]
