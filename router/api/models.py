"""What all the APIs do with the models and adapters that clients name: find them, list them, and count tokens."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from kvbaton_core.errors import KvbatonError
from kvbaton_core.settings import Task
from router.lifecycle.call import this_call
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel
from router.processing import token_lookup
from router.processing.request import RawRequest


def find_model(dispatcher: Dispatcher, name: str, task: Task = "generate") -> ServedModel:
    """Returns the model that is to answer a request. A wrong name counts as a refusal."""
    try:
        return dispatcher.find(name, task)
    except KvbatonError as error:
        dispatcher.history.note_refusal(error, this_call().tenant or "")
        raise


async def tokenize(
    dispatcher: Dispatcher, model: ServedModel, raw: RawRequest, add_special_tokens: bool | None = None
) -> list[int]:
    """Returns a request's prompt. One with images is work for a worker, so it counts as a request."""
    tenant = this_call().tenant or ""
    async with as_request(dispatcher, model) if raw.chat and raw.chat.has_images else nullcontext():
        return await token_lookup.tokenize(model.validator, raw, add_special_tokens, model.context_len, tenant)


@asynccontextmanager
async def as_request(dispatcher: Dispatcher, model: ServedModel) -> AsyncIterator[None]:
    """Holds work that needs a worker, and gives no answer, to the router's and the tenant's limits on requests."""
    call = this_call()
    tenant = call.tenant or ""
    with dispatcher.open_request(model, tenant, call):
        if allowance := dispatcher.allowance(call, tenant):
            await allowance.open()
        yield


def listed(dispatcher: Dispatcher) -> dict[str, ServedModel]:
    """Returns each model and adapter by name. The default is first, since many clients take the first."""
    models = sorted(dispatcher.models, key=lambda model: model is not dispatcher.model)
    return {name: model for model in models for name in (model.name, *sorted(model.adapters))}


def takes_images(model: ServedModel) -> bool:
    """Returns whether a model's chats may have images. While it has no workers, its checkpoint alone tells."""
    workers = model.directory.usable()
    can_read = not workers or any(worker.connection.takes_images for worker in workers)
    return can_read and not model.validator.images_problem()
