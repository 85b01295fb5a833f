"""The hypotheses of one utterance in a beam search over generated tokens. A beam of one is greedy search."""

from collections.abc import Iterable
from typing import NamedTuple

from sonant.decoding.generation import find_loop_start

LOOP_CHECK_INTERVAL = 8

# In nats. The search also ends if every active hypothesis is this much less probable than a finished one.
STOP_MARGIN = 5


class Hypothesis(NamedTuple):
    """`log_probs` and `rows` have an entry for each step, including the step that ended the text."""

    tokens: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    rows: tuple[int, ...] = ()
    """The row of the decoder's batch that predicted each token."""
    score: float = 0

    @property
    def mean_score(self) -> float:
        """Per token, counting the end token. A repetition loop's removed tokens lower it."""
        return self.score / min(len(self.log_probs), len(self.tokens) + 1)


class Candidate(NamedTuple):
    parent: Hypothesis
    row: int
    token: int
    log_prob: float


class TokenBeam:
    def __init__(self, size: int, token_limit: int, end_id: int) -> None:
        self.size, self.token_limit, self.end_id = size, token_limit, end_id
        self.active = [Hypothesis()]
        """By decreasing score. Empty once the search has ended."""
        self.finished: list[Hypothesis] = []

    def get_best(self) -> Hypothesis:
        return max(self.finished, key=lambda hypothesis: hypothesis.mean_score)

    def advance(self, candidates: Iterable[Candidate]) -> None:
        self.active = []
        for candidate in sorted(candidates, key=lambda x: -x.parent.score - x.log_prob)[: self.size]:
            self._add_candidate(candidate)
        if self.finished and self.active:
            best, leader = self.get_best(), self.active[0]
            has_enough = len(self.finished) >= self.size or best.score - leader.score > STOP_MARGIN
            if has_enough and best.mean_score >= leader.mean_score:
                self.active = []

    def _add_candidate(self, candidate: Candidate) -> None:
        """A repetition loop ends the hypothesis, which is cut after the loop's first period."""
        parent, row, token, log_prob = candidate
        is_unfinished = token != self.end_id and len(parent.tokens) >= self.token_limit
        continues = token != self.end_id and not is_unfinished
        tokens = (*parent.tokens, token) if continues else parent.tokens
        is_check_due = not continues or len(tokens) % LOOP_CHECK_INTERVAL == 0
        if is_check_due and (loop_start := find_loop_start(tokens, is_unfinished)):
            tokens, continues = tokens[:loop_start], False
        child = Hypothesis(
            tokens, (*parent.log_probs, log_prob), (*parent.rows, row), parent.score + log_prob
        )
        (self.active if continues else self.finished).append(child)
