"""Real torchrun jobs on 127.0.0.1, checked against one process, and runs that are killed."""

import os

import pytest
import resumable
import torch
import torchrun_job
import toy
from launching import FORKS, torchrun
from registry import CASES, OBJECTS, assert_right, data, fed, repeated, unlike_sizes, whole_weights
from torch.nn import functional

from deepml.distributed import EvalSampler

pytestmark = pytest.mark.filterwarnings("ignore:No (positive|negative) samples")


class Job:
    def __init__(self, folder, nodes, *parts):
        codes, self.output = torchrun(folder, nodes, *parts)
        assert set(codes) == {0}, self.output
        self.folder = folder
        self.ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(sum(nodes))]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    parts = "metrics fit frozen outputs scans tokens refusals own_wrapper own_loss sorting resume"
    parts += " upsampled unfreezing predictions streams by_steps schedules zero"
    return Job(tmp_path_factory.mktemp("two"), [2], *parts.split())


@pytest.fixture(scope="module", params=["2 processes", "3 processes on 2 nodes"])
def job(request, tmp_path_factory):
    if request.param == "2 processes":
        return request.getfixturevalue("two")
    return Job(
        tmp_path_factory.mktemp("job"),
        [2, 1],
        "fit",
        "frozen",
        "outputs",
        "scans",
        "tokens",
        "predictions",
    )


@pytest.mark.parametrize(("train", "val"), torchrun_job.SIZES)
def test_validation_equals_one_process_with_the_same_weights(job, train, val):
    history, weights, worst = job.ranks[0]["fit"][train]
    model, metrics = toy.network(toy.batch_norm()), torchrun_job.val_metrics()
    model.load_state_dict(weights)
    alone = toy.trainer(model).evaluate(toy.loader(val, 3, seed=1), metrics)
    assert {key: history[f"val_{key}"][-1] for key in alone} == pytest.approx(alone, rel=1e-6)
    assert worst == metrics["report"].worst(99)
    for rank in job.ranks[1:]:
        assert rank["fit"][train][0] == history
        torch.testing.assert_close(rank["fit"][train][1], weights, rtol=0, atol=0)


def test_each_sample_counts_once_with_every_kind_of_loader(job):
    for rank in job.ranks:
        for (size, kind), (train_loss, worst, reshuffled, val_loss) in rank["frozen"].items():
            inputs, target = toy.samples(size).tensors
            preds = toy.network()(inputs)
            loss = functional.cross_entropy(preds, target).item()
            assert [train_loss, val_loss] == pytest.approx([loss, loss], rel=1e-6), kind
            assert sorted(worst) == list(enumerate((preds.argmax(1) == target).tolist())), kind
            assert reshuffled == (size > 1 and kind in ("shuffled", "distributed")), kind


def test_an_outputs_loss_logs_and_names_count_each_sample_once(job):
    inputs, target = toy.samples(23).tensors
    preds = toy.network()(inputs)
    ce, aux = functional.cross_entropy(preds, target).item(), preds.square().mean().item()
    wanted = {
        "train_loss": ce + aux,
        "train_ce": ce,
        "train_aux": aux,
        "val_loss": ce,
        "val_ce": ce,
    }
    hits = [(f"{at}.png", hit) for at, hit in enumerate((preds.argmax(1) == target).tolist())]
    for rank in job.ranks:
        history, reports = rank["outputs"]
        assert {key: history[key][-1] for key in wanted} == pytest.approx(wanted, rel=1e-6)
        for worst, convention in reports:
            assert sorted(worst) == sorted(hits)
            assert "6 groups" in convention


def test_each_scan_counts_once_with_its_own_spacing(job):
    assert all(rank["scans"]["train_hd"] == rank["scans"]["val_hd"] == [4] for rank in job.ranks)


def test_a_callback_on_one_process_stops_all_after_the_checkpoint(job):
    saved = torch.load(job.folder / "stopped/last.pt")["history"]
    assert len(saved["lr"]) == 2
    assert all(rank["outputs"][0] == saved for rank in job.ranks)
    assert len(list((job.folder / "board").iterdir())) == 1


def test_loss_weight_gives_the_gradient_of_all_processes_tokens(job):
    inputs, target = toy.sentences(12).tensors
    plain = toy.trainer()
    wanted = functional.cross_entropy(plain.model(inputs).flatten(0, 1), target.flatten())
    wanted.backward()
    plain.optimizer.step()
    for loss, weights in (rank["tokens"] for rank in job.ranks):
        assert loss == pytest.approx([wanted.item()])
        torch.testing.assert_close(weights, plain.model.state_dict())


def test_each_prediction_comes_once_in_order_from_the_averaged_weights(job):
    model, inputs = toy.network(), toy.samples(23).tensors[0]
    model.load_state_dict(torch.load(job.folder / "averaged/last.pt")["model"])
    other, target = toy.samples(2, seed=1).tensors
    for history, found, records in (rank["predictions"] for rank in job.ranks):
        for kind, preds in found.items():
            wanted = model(toy.samples(1).tensors[0] if kind == "one" else inputs)
            torch.testing.assert_close(preds, wanted, msg=kind)
        torch.testing.assert_close(records, [{"x": x} for x in inputs])
        loss = functional.cross_entropy(model(other), target).item()
        assert history["val_b_loss"] == pytest.approx([loss])


def test_only_rank_0_draws_and_logs(job):
    assert job.output.count("epoch 1/2  train_loss") == len(torchrun_job.SIZES)
    assert len(list((job.folder / "log23").iterdir())) == 1


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("unsharded", "same first batch"),
        ("unsharded validation", "map-style data set. After 0 steps"),
        ("list", "count samples twice"),
        ("stream's order", "predict cannot keep it"),
        ("schedule", "spans 10 steps, but after sharding and accumulation this run has 6"),
        ("padding", "ignore_index=0"),
        ("long epoch", "by step 100,"),
        ("same samples", "count twice"),
        ("own data", "sizes [6, 7]"),
        ("own split", "random_split"),
        ("empty", "loader is empty"),
        ("taken folder", "another run"),
        ("nan", "became NaN"),
    ],
)
def test_every_process_gets_the_refusal(two, kind, message):
    assert all(message in rank["refusals"][kind] for rank in two.ranks)


def test_training_on_streams_ends_with_the_shortest_and_validation_counts_all(two):
    (inputs, target), plain = toy.samples(23).tensors, toy.trainer()
    groups = [*range(6), *range(9, 15)], [*range(6, 9), *range(15, 18)]
    toy.epoch_by_hand(plain, [(inputs[rows], target[rows]) for rows in groups])
    accuracy = (plain.model(inputs).argmax(1) == target).double().mean().item()
    for history, steps, weights in (rank["streams"] for rank in two.ranks):
        assert steps == 2
        torch.testing.assert_close(weights, plain.model.state_dict())
        for name in ("uneven", "empty"):
            assert history[f"val_{name}_loss"] == pytest.approx([toy.loss_by_hand(plain.model)])
            assert history[f"val_{name}_r/accuracy"] == pytest.approx([accuracy])


def test_a_run_by_steps_resumes_on_two_processes(two):
    for kind, (resumed, whole) in two.ranks[1]["by_steps"].items():
        assert len(whole["lr"]) == 4
        assert resumed == whole, kind


def test_a_schedule_is_told_the_steps_after_sharding(two):
    wanted = {"ordered": 4, "shuffled": 8, "distributed": 8, "eval": 8, "uneven": 12, "dropping": 6}
    assert all(rank["schedules"] == (wanted, wanted) for rank in two.ranks)


def test_a_zero_optimizer_saves_and_resumes(two):
    assert all(rank["zero"][0] == rank["zero"][1] for rank in two.ranks)
    assert None not in torch.load(two.folder / "zeroTrue/best.pt")["optimizer"]["state"].values()


def test_a_users_own_wrapper_reduces_once_a_step(two):
    assert [rank["own_wrapper"] for rank in two.ranks] == [2, 2]
    saved = torch.load(two.folder / "wrapped/last.pt")["model"]
    assert saved.keys() == toy.network(toy.batch_norm()).state_dict().keys()


def test_padding_is_cut_from_upsampled_logits(two):
    for history, samples, unpadded in (rank["upsampled"] for rank in two.ranks):
        assert history["train_loss"] == pytest.approx([unpadded["loss"]], rel=1e-6)
        assert samples == 4


@pytest.mark.parametrize("part", ["own_loss", "sorting"])
def test_padding_is_left_out_where_it_cannot_be_cut_off(two, part):
    history = two.ranks[0][part]
    assert history["train_loss"] == pytest.approx(history["val_loss"], rel=1e-6)


def test_eval_sampler_follows_a_group_that_starts_later(monkeypatch):
    sampler = EvalSampler(range(5))
    assert list(sampler) == [0, 1, 2, 3, 4]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (list(sampler), len(sampler)) == ([0, 2, 4], 3)


def test_a_layer_that_a_callback_unfreezes_learns_from_all_processes(two):
    plain = toy.trainer()
    plain.model[0].requires_grad_(False)
    for _ in range(2):
        toy.epoch_by_hand(plain, toy.loader(8, 8))
        plain.model.requires_grad_(True)
    for results in two.ranks:
        torch.testing.assert_close(results["unfreezing"], plain.model.state_dict())


def test_two_processes_resume_bit_for_bit(two):
    parts, whole = two.ranks[1]["resume"]
    assert parts == whole


@pytest.mark.parametrize("name", CASES)
def test_every_metric_with_a_process_that_has_no_data(two, name):
    for rank in two.ranks:
        for value in rank["metrics"][name]:
            assert_right(name, value, *data(name))
        batch = repeated(data(name), whole_weights(12))
        assert_right(name, rank["metrics"][name, "weighted"], *batch)
        if (name, "listed") in rank["metrics"]:
            one_by_one = ((a[None], b[None]) for a, b in zip(*unlike_sizes(name), strict=True))
            wanted = fed(CASES[name].make(), *one_by_one).compute()
            torch.testing.assert_close(rank["metrics"][name, "listed"], wanted)


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_on_one_process_of_two_and_dealt_over_both(two, name):
    first, *others = (value for rank in two.ranks for value in rank["metrics"][name])
    assert_right(name, first, *data(name))
    torch.testing.assert_close(others, [first] * 5, equal_nan=True)


def test_padding_an_empty_process_and_the_vote_by_hand(two):
    for rank in two.ranks:
        assert rank["metrics"]["by hand"] == pytest.approx([1 / 3, 5 / 6, 1])
        assert "Duplicate id 'same'" in rank["metrics"]["duplicate"]


ONE_EPOCH = """
import os, sys, toy

def predict(model, batch):
    if os.environ["RANK"] in sys.argv[2:]:
        raise OSError("cannot read image 17")
    return model(batch[0]), batch[1]

toy.trainer(predict=predict).fit(toy.loader())
"""


def one_epoch(folder, *failing_ranks):
    """In new interpreters, because a forked process skips what Python does at its exit."""
    (folder / "train.py").write_text(ONE_EPOCH)
    return torchrun(folder, [2], *failing_ranks, script=folder / "train.py", forked=False)


def test_a_job_leaves_its_group_quietly(tmp_path):
    assert one_epoch(tmp_path) == ([0], "")


def test_an_error_on_one_process_ends_the_job(tmp_path):
    codes, output = one_epoch(tmp_path, 1)
    assert codes == [1]
    assert "OSError: cannot read image 17" in output


@pytest.mark.parametrize(("point", "at"), [("step", 23), ("save", 2), ("save", 3)])
def test_a_run_refuses_a_rival_and_once_killed_resumes_bit_for_bit(tmp_path, point, at):
    killed, whole, (here, there) = tmp_path / "killed", tmp_path / "whole", FORKS.Pipe()
    first = FORKS.Process(target=resumable.run_until_paused, args=(killed, point, at, there))
    first.start()
    try:
        assert here.poll(120)
        files = sorted(os.listdir(killed))
        with pytest.raises(FileExistsError, match="another run that is still going"):
            resumable.run(killed)
        assert sorted(os.listdir(killed)) == files
    finally:
        first.kill()
        first.join()
    assert resumable.run(killed).history == resumable.run(whole).history
    resumable.assert_same_run(killed, whole)
