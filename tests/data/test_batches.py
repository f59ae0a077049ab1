import torch

from blockdraft.data.batches import Anchored, collate, draw_step
from blockdraft.data.domains import Mixture
from tests import tiny


def test_slots_learn_from_the_row_before_them_and_never_past_the_answer(tmp_path):
    model, sample = tiny.model(), tiny.sample(5, 3)
    features = tiny.features(tiny.student(tiny.target(model)), tmp_path)
    batch = collate([Anchored(sample, torch.tensor([5]))], features, guesses=3)
    assert batch.trained.flatten().tolist() == [True, True, False]
    top = model(sample.ids[None]).logits[0, 5:7].topk(8)
    assert torch.equal(batch.top_ids[0, 0, :2], top.indices)
    torch.testing.assert_close(batch.top_logits[0, 0, :2], top.values, atol=1e-4, rtol=1e-4)


def test_a_slots_future_is_the_last_tap_where_its_logits_are(tmp_path):
    model, sample = tiny.model(), tiny.sample(5, 9)
    features = tiny.features(tiny.student(tiny.target(model)), tmp_path)
    item = Anchored(sample, torch.tensor([5, 9]), context=torch.tensor([0, 4, 8]))
    batch = collate([item], features, 3, model.config.hidden_size)
    states = model(sample.ids[None], output_hidden_states=True).hidden_states
    expected = states[features.taps[-1] + 1][0, torch.tensor([[5, 6, 7], [9, 10, 11]])]
    torch.testing.assert_close(batch.future[0], expected.bfloat16())


def test_an_epoch_visits_each_sample_once_with_fresh_anchors_in_its_answer():
    samples = [tiny.sample(4, 30, seed) for seed in range(6)]
    epochs = [
        {
            id(d.sample): d.anchors.tolist()
            for s in steps
            for d in draw_step(Mixture([samples]), 0, s, 2, 8)
        }
        for steps in (range(3), range(3, 6))
    ]
    assert set(epochs[0]) == set(epochs[1]) == set(map(id, samples))
    for key, anchors in epochs[0].items():
        assert len(set(anchors)) == 8
        assert set(anchors) <= set(range(4, 33))
        assert anchors != epochs[1][key]


def test_a_sampled_context_holds_what_is_just_before_each_anchor():
    data = Mixture([[tiny.sample(400, 100, seed) for seed in range(4)]])
    for sampled, whole in zip(
        draw_step(data, 0, 0, 4, 5, 0.1), draw_step(data, 0, 0, 4, 5), strict=True
    ):
        assert torch.equal(sampled.anchors, whole.anchors)
        assert whole.context is None
        near = {anchor - back for anchor in sampled.anchors.tolist() for back in (1, 2, 3)}
        assert near | {0} <= set(sampled.context.tolist())
        assert 25 < len(sampled.context) - len(near) < 75
