"""REINFORCE on a bandit with a context. The network is told only the reward of the arm that it pulled."""

import numpy as np

import fastnn

ARMS, BATCH = 4, 128
rng = np.random.default_rng(0)
payoffs = rng.normal(size=(6, ARMS))


def reinforce(probabilities, advantages):
    """Each row of `advantages` is zero, but for the arm that was pulled."""
    return -(advantages * np.log(probabilities + 1e-9)).sum(axis=1)


policy = fastnn.Sequential([fastnn.Dense(32, "tanh"), fastnn.Dense(ARMS, "softmax")], seed=0)
trainer = fastnn.Trainer(policy, reinforce, fastnn.Adam(0.01, clip_norm=1.0))
for _ in range(600):
    contexts = rng.normal(size=(BATCH, len(payoffs)))
    pulled = np.eye(ARMS)[(policy(contexts).cumsum(1)[:, :-1] < rng.random((BATCH, 1))).sum(1)]
    rewards = (contexts @ payoffs * pulled).sum(1) + rng.normal(size=BATCH)
    trainer.step(contexts, pulled * (rewards - rewards.mean())[:, None])

contexts = rng.normal(size=(5000, len(payoffs)))
share = (policy(contexts) * (contexts @ payoffs)).sum(1).mean() / (contexts @ payoffs).max(1).mean()
print(f"the policy earns {share:.0%} of what the best arms would")
assert share > 0.9
