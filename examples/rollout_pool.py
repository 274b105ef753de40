"""Rollouts finish out of order, and after a kill those that were in flight are run again.

python examples/rollout_pool.py checkpoint.json
"""

import json
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from seekloader import DataLoader

EPOCHS, IN_FLIGHT, SAVE_EVERY = 2, 24, 10
PROMPTS = [f"prompt {number}" for number in range(200)]


def rollout(prompt):
    """Stands in for generation. One prompt in seven takes far longer than the others."""
    time.sleep(0.1 if PROMPTS.index(prompt) % 7 == 0 else 0.005)
    return prompt


def learn(trained, result):
    """Stands in for the update. `trained` is the model here."""
    trained.append(result)


def prompts(loader):
    """Each prompt, with the step and the place in its batch under which to commit it."""
    for _ in loader.epochs(EPOCHS):
        for batch in loader:
            step = loader.last_batch.step
            yield from ((prompt, step, row) for row, prompt in enumerate(batch))


def finished(work):
    """Keep the pool full, and give each result as soon as it is there."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        running = {}
        while True:
            while len(running) < IN_FLIGHT and (item := next(work, None)):
                prompt, step, row = item
                running[pool.submit(rollout, prompt)] = step, row
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield future.result(), *running.pop(future)


def main(path):
    loader = DataLoader(PROMPTS, batch_size=8, shuffle=True, auto_commit=False)
    trained = []
    if path.exists():
        checkpoint = json.loads(path.read_text())
        trained = checkpoint["trained"]
        loader.load_state_dict(checkpoint["loader"])
    print(f"starting after {len(trained)} rollouts", flush=True)

    def save():
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"trained": trained, "loader": loader.state_dict()}))
        partial.replace(path)

    for result, step, row in finished(prompts(loader)):
        learn(trained, result)
        loader.commit(step, [row])
        if len(trained) % SAVE_EVERY == 0:
            save()
    save()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.json"))
