import pytest

from kvbaton_core.mailbox import Mailbox, MailboxFullError


async def test_what_was_put_before_a_failure_is_read_before_it():
    mailbox, read = Mailbox(limit=3), []
    mailbox.put([1])
    mailbox.put([2, 3])
    mailbox.close(KeyError())
    mailbox.put([4])
    with pytest.raises(KeyError):
        async for batch in mailbox:
            read.append(batch)
    assert read == [[1, 2, 3]]


async def test_a_consumer_that_falls_behind_gets_an_error_and_nothing_is_kept():
    mailbox = Mailbox(limit=3)
    mailbox.put(range(4))
    assert mailbox.closed
    with pytest.raises(MailboxFullError, match="more than 3"):
        await anext(aiter(mailbox))
