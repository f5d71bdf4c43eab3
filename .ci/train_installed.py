"""Check that an installed funcnn, with no extras, is typed and trains."""

from pathlib import Path

import jax

import funcnn
from funcnn import nn

LEARNING_RATE = 0.3
STEP_COUNT = 300

package_directory = Path(funcnn.__file__).parent
assert "site-packages" in package_directory.parts
assert (package_directory / "py.typed").exists()

x1 = funcnn.randn(64, 4)
x2 = funcnn.randn(64, 5)
targets = nn.Bilinear(4, 5, 3)(x1, x2)


def compute_loss(model: nn.Bilinear) -> jax.Array:
    """Return the mean squared error."""
    errors = model(x1, x2) - targets
    return (errors**2).mean()


@jax.jit
def train_step(model: nn.Bilinear) -> tuple[nn.Bilinear, jax.Array]:
    """Return the model after one gradient descent step, and the loss before it."""
    loss, grads = jax.value_and_grad(compute_loss)(model)
    model = jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, model, grads)
    return model, loss


model = nn.Bilinear(4, 5, 3)
for _ in range(STEP_COUNT):
    model, loss = train_step(model)
assert loss < 1e-3, loss
print(f"the installed package trains to a loss of {loss:.1e}")
