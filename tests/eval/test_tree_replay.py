import pytest
import torch

from blockdraft.eval.tree_replay import lattices_along, replay_trees
from blockdraft.inference.models import Models
from blockdraft.inference.sequence import Request
from blockdraft.run.corpus import read_corpus
from tests import tiny


@pytest.mark.parametrize("has_corpus", [False, True])
def test_a_replay_makes_the_passes_that_decoding_makes(has_corpus, trained):
    corpus = read_corpus(str(trained)) if has_corpus else None
    models = Models.load(str(trained / "draft"), precision="fp32", corpus=corpus)
    engine = models.tree_engine(nodes=6)
    proposer = engine.proposer
    for sample in list(tiny.stored_samples(trained))[:4]:
        (decoded,) = engine.generate([Request(sample.prompt, len(sample.answer))])
        # Not the cached features, whose rounding to bf16 reorders near ties.
        with torch.no_grad():
            ((_, _, context),) = models.target.prefill(
                sample.ids[None, :-1], 0, None, proposer.taps
            )
        lattices = lattices_along(proposer, sample, context)
        assert replay_trees(engine.planner, sample, lattices) == decoded.produced
