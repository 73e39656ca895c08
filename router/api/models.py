"""The models and adapters that clients can name, as all the APIs find and list them."""

from kvbaton_core.errors import KvbatonError
from router.lifecycle.call import this_call
from router.lifecycle.dispatcher import Dispatcher
from router.lifecycle.served_model import ServedModel


def find_generating(dispatcher: Dispatcher, name: str) -> ServedModel:
    """Returns the model that is to answer a request. A wrong name counts as a refusal."""
    try:
        return dispatcher.find(name, "generate")
    except KvbatonError as error:
        dispatcher.history.note_refusal(error, this_call().tenant or "")
        raise


def listed(dispatcher: Dispatcher) -> dict[str, ServedModel]:
    """Returns each model and adapter by name. The default is first, since many clients take the first."""
    models = sorted(dispatcher.models, key=lambda model: model is not dispatcher.model)
    return {name: model for model in models for name in (model.name, *sorted(model.adapters))}


def takes_images(model: ServedModel) -> bool:
    """Returns whether a model's chats may have images. While it has no workers, its checkpoint alone tells."""
    workers = model.directory.usable()
    can_read = not workers or any(worker.connection.takes_images for worker in workers)
    return can_read and not model.validator.images_problem()
