"""Which points the dump keeps after restarts, beside other jobs and late evaluations."""

import itertools
import random
from collections import defaultdict

import pytest

from scale_bema.cli.main import main
from tests.metrics.logs import curve, dump, point, points, restart, write_events


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def job(start_time, steps, value, *tags):
    return [point(start_time + n, step, value, tag) for n, step in enumerate(steps) for tag in tags]


class Simulation:
    """Knows which iteration each point belongs to, which the files do not say."""

    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), itertools.count(1000)
        self.files = defaultdict(list)
        self.truth = {}  # (tag, step) -> (the iteration that a rollback can undo, value)

    def log(self, file, tag, step, iteration):
        time = next(self.clock)
        self.files[file].append(point(time, step, time, tag))
        self.truth[tag, step] = iteration, time

    def run(self):
        rng, iteration, launch = self.rng, 0, 0
        every, batch = rng.choice([1, 1, 5]), rng.choice([1, 3, 32])
        two_ranks, folders = rng.random() < 0.3, rng.random() < 0.5
        for _ in range(rng.randint(1, 5)):
            iteration = rng.randint(0, iteration // every) * every  # A checkpoint, or the start.
            self.truth = {key: old for key, old in self.truth.items() if old[0] <= iteration}
            launch += rng.random() < 0.7  # Otherwise it goes back in the same process.
            folder = f"exp_{launch}" if folders else "."
            trainer, other_rank = (folder, f"{launch}.0"), (folder, f"{launch}.1")
            if rng.random() < 0.5:
                for file in [trainer, other_rank][: 1 + two_ranks]:
                    self.files[file].append(restart(next(self.clock), iteration + 1))
            for _ in range(rng.randint(12 if two_ranks else 4, 20)):  # Until it is killed.
                iteration += every
                self.log(trainer, "loss vs samples", iteration * batch, iteration)
                self.log(trainer, "loss", iteration, iteration)
                if two_ranks:
                    self.log(other_rank, "memory of rank 1", iteration, iteration)
                if iteration % (4 * every) == 0:
                    self.log(trainer, "eval/loss", iteration, iteration)
                    self.log(trainer, "eval/loss vs samples", iteration * batch, iteration)
                if rng.random() < 0.1:
                    self.log((".", "evaluator"), "accuracy", iteration, 0)
        for number in range(rng.randint(0, 2)):
            tag = rng.choice(["eval/loss", "loss", "accuracy", "new"])
            for step in rng.sample(range(1, iteration + 1), rng.randint(1, 3)):
                self.log((rng.choice([".", "late"]), f"late{number}"), tag, step, 0)


@pytest.mark.parametrize("seed", range(60))
def test_any_history_gives_the_kept_runs_points(logs, seed):
    simulation = Simulation(seed)
    simulation.run()
    for (folder, name), events in simulation.files.items():
        write_events(logs / folder, events, name)
    found = {(tag, int(s)): v for tag, steps in dump(logs).items() for s, v in steps.items()}
    assert found == {key: value for key, (_, value) in simulation.truth.items()}


def test_points_that_a_marker_drops_are_no_conflicts(logs, capsys):
    write_events(logs, points(100, range(1, 7), 1) + points(106, [5], 1, "eval"))
    write_events(logs, [restart(200, 4), point(201, 4, 2)], name="2")
    assert dump(logs, "--error-on-conflicts") == {"loss": curve(([1, 2, 3], 1), ([4], 2))}
    assert "4 abandoned" in capsys.readouterr().err


def test_a_second_run_leaves_nothing_of_the_first(logs):
    steps, first = range(1, 4), points(100, range(1, 41), 1)
    first.insert(2, point(101.5, 2, 1, "eval"))
    write_events(logs / "monday", first)
    write_events(logs / "tuesday", points(200, steps, 2))
    assert dump(logs) == {"loss": curve((steps, 2))}


def test_runs_at_the_same_time_are_refused_and_ranks_are_not(logs, capsys):
    write_events(logs / "lr1", points(100, range(1, 6), 1))
    path = write_events(logs / "lr2", points(102, range(1, 4), 2), name="2")
    assert main(["metrics", "dump", str(logs)]) == 2
    assert "lr2 hold different runs" in capsys.readouterr().err
    path.rename(logs / "lr1" / path.name)
    assert dump(logs) == {"loss": curve(([1, 2, 3], 2), ([4, 5], 1))}


@pytest.mark.parametrize("steps", [range(7, 61, 7), range(20, 201, 20)])
def test_a_curve_among_anothers_steps_is_refused(logs, steps, capsys):
    write_events(logs / "train", points(100, range(10, 201, 10), 1))
    write_events(logs / "val", points(200, steps, 2))
    assert main(["metrics", "dump", str(logs)]) == 2
    assert "may be another run" in capsys.readouterr().err


def test_scoring_two_epochs_again_replaces_only_those_values(logs):
    write_events(logs, job(100, range(1, 21), 1, "loss", "val/loss", "val/acc"))
    write_events(logs, job(200, [5, 6], 2, "val/loss", "val/acc"), name="2")
    old = curve((range(1, 21), 1))
    new = old | curve(([5, 6], 2))
    assert dump(logs) == {"loss": old, "val/loss": new, "val/acc": new}


def test_a_restart_cuts_a_curve_of_epochs_at_its_own_step(logs):
    epochs = [point(100 + 4 * epoch, epoch, 1, "acc") for epoch in range(1, 6)]
    write_events(logs, sorted(points(101, range(1, 21), 1) + epochs, key=lambda e: e.wall_time))
    again = [restart(200, 9), *points(201, range(9, 13), 2), point(205, 3, 2, "acc")]
    write_events(logs, again, name="2")
    assert dump(logs)["acc"] == curve(([1, 2], 1), ([3], 2))


def test_one_shared_tag_does_not_make_two_jobs_one(logs):
    write_events(logs, job(100, [1, 2, 3], 1, "loss", "epoch"))
    write_events(logs, [restart(200, 2), *job(201, [2], 1, "accuracy", "epoch")], name="2")
    assert dump(logs)["loss"] == curve(([1, 2, 3], 1))


@pytest.mark.parametrize("second", ["first", "second"])
def test_a_restart_that_has_logged_nothing_yet(logs, second, capsys):
    events = [point(100 + s, s * n, 1, f"x{n}") for s in range(1, 7) for n in (1, 32)]
    write_events(logs / "first", events)
    write_events(logs / second, [restart(200, 4)], name="2")
    found = dump(logs)
    assert found["x1"] == curve(([1, 2, 3], 1)) and found["x32"] == curve(([32, 64, 96], 1))
    write_events(logs, points(100, [5], 1, "accuracy"))
    assert main(["metrics", "dump", str(logs)]) == 2
    assert "one of several jobs" in capsys.readouterr().err


@pytest.mark.parametrize("marker", [[], [restart(103.5, 4)]])
def test_the_replaced_job_logs_on_after_the_restart(logs, marker):
    write_events(logs / "first", points(100, range(1, 9), 1))
    write_events(logs / "second", [*marker, point(104, 4, 2), point(200, 5, 2)], name="2")
    assert dump(logs) == {"loss": curve(([1, 2, 3], 1), ([4, 5], 2))}


@pytest.mark.parametrize(
    ("later", "kept"), [([], [2, 4, 6, 8]), ([10], [2, 4, 6, 8, 10]), ([4, 6], [2, 4, 6])]
)
def test_a_monitor_that_starts_over_at_each_launch_cuts_only_its_own_curve(logs, later, kept):
    write_events(logs, points(90, range(9), 1, "gpu") + points(100, [2, 4, 6, 8], 1))
    write_events(logs, points(200, range(5), 2, "gpu") + points(210, later, 1), name="2")
    assert dump(logs) == {"gpu": curve((range(5), 2)), "loss": curve((kept, 1))}


@pytest.mark.parametrize("steps", [[20], [20, 30, 40], [40, 20], [15, 25, 35]])
@pytest.mark.parametrize("tag", ["eval", "loss"])
def test_a_late_evaluation_replaces_only_its_own_steps(logs, tag, steps):
    write_events(logs, points(100, range(1, 61), 1) + points(160, range(10, 61, 10), 1, "eval"))
    before = dump(logs)
    write_events(logs / "late", points(200, steps, 2, tag))
    assert dump(logs) == before | {tag: before[tag] | curve((steps, 2))}


@pytest.mark.slow
@pytest.mark.parametrize("marker", [True, False])
def test_pytorchs_own_writer_with_the_sub_folders_of_add_scalars(logs, marker):
    from torch.utils.tensorboard import SummaryWriter

    last = 3 if marker else 4
    for value, steps in ((1, range(1, 7)), (2, range(3, last + 1))):
        with SummaryWriter(logs, purge_step=steps[0] if marker else None) as writer:
            for step in steps:
                writer.add_scalar("new", value, step, new_style=True)
                writer.add_scalars("a/loss", {"train": value, "held/out": value}, step)
                writer.add_text("sample", "hello", step)
                if step == 5:
                    writer.add_scalars("rare", {"x": value}, step)
    expected = curve(([1, 2], 1), (range(3, last + 1), 2))
    assert dump(logs) == {"new": expected, "a/loss": expected}
