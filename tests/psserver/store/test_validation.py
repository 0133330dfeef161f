"""Each batch of a shared validation is in one record, whatever is repeated, lost or late."""

import json

from hypothesis import given
from hypothesis import strategies as st

import idl
from psserver.store.validation import Validation


@given(st.integers(1, 40), st.lists(st.tuples(st.sampled_from("cabx"), st.booleans(), st.floats(0, 1)), max_size=60))
def test_each_batch_is_scored_once(batches, events):
    now, seen, over = [0.0], {name: [] for name in "cabx"}, set()
    claims = {name: idl.Scored(digest=str(name == "x"), batches=batches, wanted=3, patience=1) for name in seen}
    validation = Validation("c", claims["c"], lambda: now[0])
    for name, is_lost, seconds in [*events, *[("c", False, 1)] * 100]:
        now[0] += seconds
        scoring = None if name in over else validation.claim(name, claims[name], 3)
        if scoring is None or is_lost:
            continue
        if scoring.is_over and name == "c":
            break
        over |= {name} if scoring.is_over else set()
        if scoring.start < scoring.stop:
            seen[name] += range(scoring.start, scoring.stop)
            claims[name].start, claims[name].record = scoring.start, json.dumps(seen[name]).encode()
    assert sorted(batch for record in scoring.records for batch in json.loads(record)) == list(range(batches))
    assert seen["x"] == []
