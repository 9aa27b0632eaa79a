"""Beam selection. A search grows a tree of tokens; a beam or a finished hypothesis is the path to one of its nodes."""

from typing import NamedTuple

from tokenloom.messages.decoding import Decoding, SampleExtras
from tokenloom.messages.events import ROOT, BeamNode


class Beam(NamedTuple):
    """A path of the search that is still growing."""

    node: int
    cum_log_prob: float
    parent: int  # the beam of the step before that it continues
    token: int


class BeamSearch:
    """Chooses one request's beams at each step, and keeps its best finished hypotheses."""

    def __init__(self, decoding: Decoding) -> None:
        assert decoding.beams is not None
        self._decoding, self._settings = decoding, decoding.beams
        self.beams = [Beam(ROOT, 0.0, 0, 0)]  # best first; none once the search is over
        self.num_steps = 0
        self._num_nodes = 0
        self._finished: list[tuple[float, int]] = []  # (score, node), best first

    @property
    def leaves(self) -> list[int]:
        """The last node of each beam while there are any, and then of each finished hypothesis."""
        return [beam.node for beam in self.beams] or [node for _, node in self._finished]

    def advance(self, histories: list[list[int]], candidates: list[SampleExtras]) -> list[BeamNode]:
        """Takes each beam's tokens and best continuations, and returns the new nodes."""
        settings, previous = self._settings, self.beams
        # Ties go to the lower parent, then to the lower token, whatever order the rows ran in.
        best_first = sorted(
            (-(previous[parent].cum_log_prob + log_prob + settings.diversity_rate * parent), parent, token, log_prob)
            for parent, best in enumerate(candidates)
            for token, log_prob in zip(best.top_tokens, best.top_log_probs, strict=True)
        )
        self.beams, self.num_steps = [], self.num_steps + 1
        nodes: list[BeamNode] = []
        for place, (_, parent, token, log_prob) in enumerate(best_first):
            reason = self._decoding.stops.reason(histories[parent], token)
            if reason and place >= settings.width:
                continue
            node, cum_log_prob = self._num_nodes + len(nodes), previous[parent].cum_log_prob + log_prob
            nodes.append(BeamNode(previous[parent].node, token, log_prob, reason, self._wanted(candidates[parent])))
            if reason:
                self._finished.append((self._score(cum_log_prob, self.num_steps), node))
            else:
                self.beams.append(Beam(node, cum_log_prob, parent, token))
            if len(self.beams) == settings.width:
                break
        self._num_nodes += len(nodes)
        self._finished = sorted(self._finished, key=lambda hypothesis: -hypothesis[0])[: settings.width]
        if self.beams and self._is_settled():
            self.beams = []
        return nodes

    def _score(self, cum_log_prob: float, length: int) -> float:
        return cum_log_prob * float(length**-self._settings.length_penalty)

    def _is_settled(self) -> bool:
        """Whether the search can stop, because `early_stopping` expects no beam to beat the finished hypotheses."""
        if len(self._finished) < self._settings.width:
            return False
        if self._settings.early_stopping == 1:
            return True
        longest = self._decoding.stops.max_len - self._decoding.prompt_len
        length = longest if self._settings.early_stopping else self.num_steps
        return self._finished[-1][0] >= self._score(max(beam.cum_log_prob for beam in self.beams), length)

    def _wanted(self, extras: SampleExtras) -> SampleExtras | None:
        """Returns the part of a beam's candidates that the request has asked to see."""
        wanted = self._decoding.output
        if not (wanted.num_top or wanted.generation_logits):
            return None
        return SampleExtras(
            extras.top_tokens[: wanted.num_top], extras.top_log_probs[: wanted.num_top], 0, extras.logits
        )
