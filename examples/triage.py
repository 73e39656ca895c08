"""A decision pipeline: route each ticket with one forward pass a question, and generate text only where it is sure.

python examples/triage.py [--sure 0.6]
"""

import argparse
import sys

from kvbaton import Client, KvbatonError

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this ticket?",
        "criteria": {
            "billing": "Payments, invoices and refunds",
            "shipping": "Deliveries and lost parcels",
            "technical": "Errors, crashes and logging in",
        },
    },
    "urgent": {"type": "noul", "instructions": "Does the customer need an answer today?"},
}
TICKETS = (
    "I was charged twice for my March invoice. Please refund one of the payments.",
    "My parcel has not been delivered, and I need it for a wedding tomorrow!",
    "The app crashes with an error whenever I try to log in.",
)


def triage(client: Client, ticket: str, sure: float) -> str:
    # A small model favours some places in a list, so each option takes a turn in each.
    answers = client.decide(ticket, QUESTIONS, rotations=3).answers
    team, urgent = answers["team"], answers["urgent"]
    verdict = f"{team.choice} {team.confidence:.0%}, urgent {urgent.noul:.0%}"
    # Until `kvbaton calibrate` has seen labelled tickets, these probabilities rank well at best.
    if team.confidence < sure:
        return f"{verdict}: left for a person"
    request = f"You work in the {team.choice} team. Reply to this customer in one sentence:\n{ticket}"
    return f"{verdict}: drafted {client.chat(request, max_tokens=40, temperature=0).result().text!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sure", type=float, default=0.6, help="the least confidence to act on")
    sure = parser.parse_args().sure
    with Client() as client:
        for ticket in TICKETS:
            print(f"{ticket}\n  {triage(client, ticket, sure)}")


if __name__ == "__main__":
    try:
        main()
    except KvbatonError as error:
        sys.exit(f"error: {error}")
