import torch
from hypothesis import given
from hypothesis import strategies as st

from adversarial_gym.learning.replay import Mirror, Replay
from adversarial_gym.runtime.run_directory import RunDirectory


def stacks(first, count):
    """Step n observes the planes n, n + 1 and n + 2."""
    steps = torch.arange(first, first + count)
    planes = (steps[:, None] + torch.arange(3))[..., None, None].expand(-1, -1, 4, 4)
    return {"image": planes.to(torch.uint8), "next": (planes + 1).to(torch.uint8), "step": steps}


@given(st.integers(1, 30), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_it_holds_the_latest_rows_whole(capacity, lengths):
    replay, total = Replay(capacity), 0
    for length in lengths:
        replay.extend(stacks(total, length))
        total += length
    rows = replay.take(torch.arange(len(replay)), "image", "next", "step")
    assert sorted(rows["step"].tolist()) == list(range(max(0, total - capacity), total))
    assert torch.equal(rows["image"][:, :, 0, 0], (rows["step"][:, None] + torch.arange(3)).byte())
    assert torch.equal(rows["next"], rows["image"] + 1)


def test_a_mirror_holds_the_same_rows_as_chunks_come_and_go():
    torch.manual_seed(0)
    replay, mirror = Replay(12), Mirror(torch.device("cpu"))
    for first in range(0, 35, 7):
        replay.extend(stacks(first, 7))
        mirror.update(replay._rows[: len(replay)], replay._planes, ["image", "next"])
        rows = mirror.sample(200, "image", "next", "step")
        assert set(rows["step"].tolist()) == set(range(max(0, first - 5), first + 7))
        assert torch.equal(rows["image"], stacks(0, 35)["image"][rows["step"]])
        assert torch.equal(rows["next"], rows["image"] + 1)


def test_shared_planes_are_stored_once_and_come_back(tmp_path):
    with RunDirectory(tmp_path, "test", {}) as run:
        replay, restored = Replay(100, run), Replay(100, run)
        replay.extend(stacks(0, 50))
        restored.restore(replay.chunks)
        assert len(run.load("replay/0")["planes"]) == 53
    assert torch.equal(restored.take(torch.arange(50), "image")["image"], stacks(0, 50)["image"])
