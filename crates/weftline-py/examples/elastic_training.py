"""Three ranks train a linear model. One is killed: the others go on, and it comes back.

python elastic_training.py            starts them, kills one and starts that again
python elastic_training.py FOLDER RANK [again]
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from numpy.typing import NDArray

import weftline

RANKS, FEATURES, BATCH = 3, 32, 64
TRUTH = np.linspace(-1, 1, FEATURES)


def gradient(weights: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.float64]:
    inputs = random.normal(size=(BATCH, FEATURES))
    return np.asarray(inputs.T @ (inputs @ (weights - TRUTH)) / BATCH)


def catch_up(group: weftline.Group, step: int, weights: NDArray[np.float64]) -> int:
    """Ranks may have stopped a step apart, and one that has come back has nothing. All take the latest."""
    steps = np.zeros(group.size, np.int64)
    group.all_gather(np.array([step], np.int64), out=steps)
    group.broadcast(weights, int(steps.argmax()))
    return int(steps.max())


def train(folder: str, rank: int, again: bool) -> None:
    meeting = weftline.Meeting(rank, RANKS, at=folder, key=b"an example's")
    group = meeting.rejoin() if again else meeting.join()
    random, weights, step = np.random.default_rng(rank), np.zeros(FEATURES), 0
    is_new = True
    # It goes on until the rank that started again has had some steps too.
    steps_again = np.zeros(1, np.int64)
    while steps_again[0] < 100:
        try:
            if is_new:
                step, is_new = catch_up(group, step, weights), False
                print(f"rank {rank}: {group.size} ranks from step {step}", flush=True)
            update = gradient(weights, random)
            group.all_reduce(update, "avg")
            weights, step = weights - 0.2 * update, step + 1
            steps_again += again
            group.all_reduce(steps_again, "max")
            if group.size < RANKS and (larger := group.admit(meeting)):
                group, is_new = larger, True
            time.sleep(0.002)
        except weftline.GroupError as error:
            print(f"rank {rank}: {error}", flush=True)
            group, is_new = group.shrink(), True
    assert np.allclose(weights, TRUTH), "the model has not converged"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def start(rank: int, *more: str) -> subprocess.Popen[str]:
            return subprocess.Popen([sys.executable, __file__, folder, str(rank), *more], stdout=subprocess.PIPE, text=True)

        def show(rank: subprocess.Popen[str], until: str) -> None:
            for line in rank.stdout or ():
                print(line, end="")
                if until in line:
                    return
            sys.exit("a rank has ended early")

        ranks = [start(rank) for rank in range(RANKS)]
        try:
            show(ranks[2], until="3 ranks")
            time.sleep(0.2)
            ranks[0].kill()
            ranks[0].communicate()
            show(ranks[2], until="2 ranks")
            ranks[0] = start(0, "again")
            show(ranks[2], until="3 ranks")
            if any(rank.wait() for rank in ranks):
                sys.exit("a rank has failed")
            print("all three have the trained model")
        finally:
            for rank in ranks:
                rank.kill()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1], int(sys.argv[2]), again=len(sys.argv) > 3)
    else:
        main()
