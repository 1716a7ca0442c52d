"""A trainer publishes its model now and then, and servers pull each version and relay it to each other."""

import torch

import laneway
from laneway.torch import Publisher, Subscriber

STEPS, PUBLISH_EVERY = 30, 10


def train(me: laneway.Member, model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Publisher(me, model) as publisher:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            (model(torch.randn(8, 512)) - 1).square().mean().backward()
            optimizer.step()
            if step % PUBLISH_EVERY == 0:
                publisher.publish(step)
                print(f"step {step} gives {model(torch.ones(512)).sum():.4f}")
        publisher.wait(me.role_size("server") or 0, timeout=60)


def serve(me: laneway.Member, model: torch.nn.Module) -> None:
    with Subscriber(me, model, source="trainer") as subscriber:
        while subscriber.version != STEPS:
            step = subscriber.pull(timeout=60)
            print(f"step {step} gives {model(torch.ones(512)).sum():.4f}")


if __name__ == "__main__":
    with laneway.join("sync-weights") as member:
        network = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
        (train if member.role == "trainer" else serve)(member, network)
