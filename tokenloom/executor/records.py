"""The parts of a transcript: what a sequence has generated, the tree of a beam search, and a prompt's scores."""

from dataclasses import dataclass, field

from tokenloom.api.enums import FinishReason
from tokenloom.api.history import History
from tokenloom.api.response import EndToken, SharedLogits, TopLogProbs
from tokenloom.messages.decoding import SampleExtras
from tokenloom.messages.events import ROOT, BeamNode, BeamStep, Token
from tokenloom.messages.step import PromptScores


@dataclass(slots=True)
class Track:
    """Holds what one sequence or beam has generated."""

    tokens: list[int] = field(default_factory=list)
    log_probs: History[float] = field(default_factory=History)
    tops: History[TopLogProbs] = field(default_factory=History)
    logits: list[bytes] = field(default_factory=list)  # one for each step whose logits have not been sent yet
    cum_log_prob: float = 0.0
    end: EndToken | None = None
    reason: FinishReason = FinishReason.NOT_FINISHED
    num_sent: int = 0  # how many of its tokens streamed results have carried
    num_steps: int = 0  # stays 0 in a beam, whose steps the tree counts

    @property
    def tokens_per_step(self) -> float:
        """Returns the tokens so far, with the end token, over their steps. Accepted drafts raise it above 1."""
        return (len(self.tokens) + (self.end is not None)) / self.num_steps if self.num_steps else 1.0

    def add(self, step: Token | BeamNode) -> None:
        """Appends a token and its log probs. An end token counts in `cum_log_prob`, but is kept apart in `end`."""
        log_prob, top = step.log_prob, None
        self.cum_log_prob += log_prob
        if extras := step.extras:
            log_prob, top = log_prob - extras.top_k_log_mass, _top(extras) or None
            if extras.logits:
                self.logits.append(extras.logits)
        if step.reason:
            self.reason = step.reason
            if step.reason == FinishReason.END_ID:
                self.end = EndToken(step.token, log_prob, top)
                return
        self.tokens.append(step.token)
        self.log_probs.append(log_prob)
        if top:
            self.tops.append(top)


class BeamTree:
    """Holds the nodes of a beam search, and the furthest step that it has made, which outlasts a replay."""

    def __init__(self) -> None:
        self.nodes: list[BeamNode] = []
        self.live_leaves = [ROOT]
        self.num_steps = 0
        self._furthest: tuple[list[BeamNode], list[int]] = [], []  # that step's nodes and leaves

    def add(self, event: BeamStep) -> bool:
        """Records a step, and returns whether it is news. A replay starts again at step 0, and first catches up."""
        if event.step == 0:
            self.nodes = []
        self.nodes += event.nodes
        self.live_leaves = event.leaves
        if is_news := event.step > self.num_steps or event.is_last:
            self.num_steps, self._furthest = event.step, (self.nodes, event.leaves)
        return is_news

    def best(self, count: int) -> list[Track]:
        """Returns the best beams of the furthest step, or empty ones before the first."""
        nodes, leaves = self._furthest
        return [trace(nodes, leaf) for leaf in leaves[:count] or [ROOT] * count]


class PromptRecord:
    """Holds the scores of the prompt, which all of a request's results share."""

    def __init__(self) -> None:
        self.log_probs: History[float | None] = History([None])
        self.tops: History[TopLogProbs | None] = History([None])
        self._logits: list[bytes] = []  # one for each part of the prompt
        self._shared: SharedLogits | None = None

    def add(self, scores: PromptScores) -> None:
        """Records the scores of a part of the prompt. After a pause they start again, and replace the old ones."""
        self._logits, self._shared = [*(self._logits if scores.start else []), scores.logits], None
        self.log_probs[scores.start + 1 :] = scores.log_probs
        self.tops[scores.start + 1 :] = map(_top, scores.tops)

    def logits(self, vocab_size: int) -> SharedLogits:
        if self._shared is None:
            self._shared = SharedLogits([self._logits], (sum(map(len, self._logits)) // (4 * vocab_size), vocab_size))
        return self._shared


def _top(extras: SampleExtras) -> TopLogProbs:
    return dict(zip(extras.top_tokens, extras.top_log_probs, strict=True))


def trace(nodes: list[BeamNode], leaf: int) -> Track:
    """Rebuilds a beam by following the parents from its last node."""
    path = []
    while leaf != ROOT:
        path.append(nodes[leaf])
        leaf = nodes[leaf].parent
    track = Track()
    for node in reversed(path):
        track.add(node)
    return track
