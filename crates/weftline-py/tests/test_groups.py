"""Groups and collectives. Unless a test starts processes, each rank is a thread."""

import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weftline
from support import LONG, PATIENCE, interrupt, interruptible, python
from weftline import Group, Meeting

RANKS = 3


class Table(dict):
    def set(self, key, value):
        self[key] = value


def on_each(body, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(body, ranks, timeout=PATIENCE))


@pytest.fixture
def groups():
    table = Table()
    groups = on_each(lambda rank: Meeting(rank, RANKS, store=table, timeout=PATIENCE).join(), range(RANKS))
    for group in groups:
        group.timeout = PATIENCE
    yield groups
    on_each(lambda group: group.endpoint.close(), groups)


def test_each_collective_in_place_and_not(groups):
    def run(group):
        rank = group.rank

        def after(call, values, *arguments, **options):
            values = np.array(values, np.int32)
            call(values, *arguments, **options)
            return values.tolist()

        def into(call, count, values, *arguments, **options):
            out = np.full(count, -1, np.int32)
            call(np.array(values, np.int32), *arguments, out=out, **options)
            return out.tolist()

        assert after(group.broadcast, [rank], 1) == [1]
        assert after(group.all_reduce, [rank, 1], "max") == [2, 1]
        assert after(group.reduce, [rank], 1) == [3 if rank == 1 else rank]
        assert into(group.reduce, 1, [rank], 1) == [3 if rank == 1 else -1]
        assert after(group.all_gather, [rank] * 3) == [0, 1, 2]
        assert into(group.all_gather, 3, [rank] * rank, counts=[0, 1, 2]) == [1, 2, 2]
        assert into(group.gather, 3, [rank], 2) == ([0, 1, 2] if rank == 2 else [-1] * 3)
        assert into(group.scatter, 1, [5, 6, 7] if rank == 0 else []) == [5 + rank]
        assert after(group.reduce_scatter, [1, 2, 3])[rank] == 3 * (rank + 1)
        assert after(group.all_to_all, [10 * rank + to for to in range(3)]) == [rank, 10 + rank, 20 + rank]
        assert into(group.all_to_all, 3, [rank] * 3 * rank, out_counts=[0, 1, 2]) == [1, 2, 2]
        blocks = [bytearray(count) for count in range(3)]
        group.all_gather(bytes([7] * rank), out=blocks)
        assert blocks == [b"", b"\7", b"\7\7"]

    on_each(run, groups)


def test_each_type_is_reduced_as_what_it_is(groups):
    def run(group):
        for dtype in ["i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16"]:
            values = np.full(LONG // 64, 1 + group.rank, dtype)
            group.all_reduce(values, "prod")
            assert (values == 6).all()
        truths, doubles = np.array([group.rank == 1, False]), array.array("d", [group.rank])
        handles = [group.all_reduce(truths, wait=False), group.all_reduce(doubles, "avg", wait=False)]
        handles[1].wait()
        assert handles[0].done() and truths.tolist() == [True, False] and doubles[0] == 1

    on_each(run, groups)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda group: group.all_reduce(np.zeros(1), "mean"), "no reduction"),
        (lambda group: group.all_reduce(np.zeros(1, ">f4")), "no type"),
        (lambda group: group.all_reduce(np.zeros(1), out=np.zeros(2, "f4")), "different types"),
        (lambda group: group.all_reduce(b"read only"), "read-only"),
        (lambda group: group.all_reduce(np.zeros((4, 4))[:, 0]), "contiguous"),
        (lambda group: group.all_gather(np.zeros(1), out=[np.zeros(1)] * 2), "2 buffers"),
        (lambda group: group.all_reduce((0, 8, None)), "takes an array"),
        (lambda group: group.isend(0, (0, 8, None)), "takes an array"),
        (lambda _: Meeting(1), "together"),
        (lambda _: Meeting(2, 2), "rank 2 of 2"),
    ],
)
def test_a_wrong_call_is_refused(call, words):
    with pytest.raises((weftline.InvalidError, TypeError, BufferError), match=words):
        call(Group.join())


def test_errors_have_their_classes_and_ranks(groups):
    def run(group):
        pair = group.subgroup([0, 2])
        if pair:
            with pytest.raises(weftline.MismatchError, match="2 float64") as caught:
                pair.all_reduce(np.zeros(1 + pair.rank))
            assert caught.value.ranks == [0, 1]

    on_each(run, groups)
    handle = groups[1].barrier(wait=False)
    with pytest.raises(weftline.TimedOutError):
        handle.wait(0.01)
    groups[0].timeout = 0.1
    for wait in (groups[0].barrier, handle.wait, handle.wait):
        with pytest.raises(weftline.RanksMissingError) as caught:
            wait()
        assert caught.value.ranks == [2]


def test_ranks_send_to_each_other(groups):
    room = np.zeros(LONG, np.uint8)
    receiving = groups[0].irecv(None, room, tag=4)
    groups[2].isend(0, np.ones(LONG, np.uint8), tag=4).wait(PATIENCE)
    assert receiving.wait(PATIENCE) == 2 and room.all()


def test_an_exception_of_the_stores_is_the_joins():
    class Broken(Table):
        def get(self, key):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Meeting(1, 2, store=Broken()).join()


def test_a_launchers_variables_are_all_that_it_takes(tmp_path):
    code = "import numpy; g = weftline.Group.join(); x = numpy.ones(1); g.all_reduce(x); print(g.rank, x[0])"
    job = {"HOME": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    ranks = [python(code, SLURM_PROCID=str(rank), **job) for rank in (1, 0)]
    assert [rank.communicate(timeout=PATIENCE)[0] for rank in ranks] == ["1 2.0\n", "0 2.0\n"]


def test_a_signal_interrupts_a_join(tmp_path):
    code = """
        meeting = weftline.Meeting(0, 2, at=sys.argv[1], key=b"key")
        try:
            print(flush=True)
            meeting.join()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with interruptible(code, tmp_path) as child:
        child.stdout.readline()
        interrupt(child)
        assert child.stdout.read() == "interrupted\n"
