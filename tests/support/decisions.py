"""Questions for the tiny model, and what `transformers` makes of them."""

from kvbaton_core.decisions.calibration import softmax
from tests.support.models import BOS, EOS

SPAM = {"type": "noul", "instructions": "Spam?"}
TEAM = {"type": "choice", "instructions": "Who?", "criteria": {"sales": "Prices", "legal": None, "ops": None}}
URGENCY = {"type": "score", "instructions": "When?", "criteria": ["later", "soon", "now"]}


def label_shares(reference, content, lead_in, labels):
    """The probability of each one-letter label among all tokens."""
    prompt = [BOS, *f"user: {content}".encode(), EOS, *f"assistant: {lead_in}".encode()]
    return softmax(reference.logits(prompt)[-1].astype(float))[list(labels.encode())]
