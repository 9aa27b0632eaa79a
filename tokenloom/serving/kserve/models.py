"""The models that a client can name, over HTTP and gRPC alike. All of them are served by the one executor."""

import re
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from itertools import chain

from tokenloom.api.errors import InvalidArgumentError, UnsupportedError
from tokenloom.serving.common.errors import NotFoundError
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.kserve import ensemble, fastertransformer
from tokenloom.serving.kserve.forms import Field, Form, Reply
from tokenloom.serving.kserve.inference import Inference, ServerState
from tokenloom.serving.kserve.tensorrt_llm import ids, text
from tokenloom.serving.kserve.tensors import Tensors
from tokenloom.text.prompts import continues_prompt
from tokenloom.version import __version__

VERSION = "1"
FORMS = {  # of each model but `fastertransformer`, whose form depends on what is loaded
    "preprocessing": [ensemble.PREPROCESSING],
    "postprocessing": [ensemble.POSTPROCESSING],
    "ensemble": [ensemble.ENSEMBLE, text.FORM],
    "tensorrt_llm_bls": [text.FORM],
    "tensorrt_llm": [ids.FORM],
}
# The inputs of any form that `generate` must not ignore.
CONSTRAINTS = {
    name
    for form in chain(*FORMS.values(), [fastertransformer.GPT, fastertransformer.T5, fastertransformer.OLD])
    for name in chain((field.name for field in form.inputs), form.unbuilt)
    if name in form.unbuilt or re.search("words|bias|guided|lora|decoder|draft_input", name)
}


class UnbuiltCallError(UnsupportedError):
    """The client has made one of Triton's calls that this server does not answer."""

    def __init__(self, call: str) -> None:
        super().__init__(
            f"{call} is not supported: Tokenloom does not load or unload models, share memory with clients, "
            "or take settings for tracing and logging"
        )


def server_metadata() -> Json:
    extensions = ["binary_tensor_data", "model_configuration", "generate", "statistics", "model_repository"]
    return {"name": "tokenloom", "version": __version__, "extensions": extensions}


async def index(service: Service, *, only_ready: bool) -> list[Json]:
    """Returns each model's name and state. All are ready, or none is."""
    is_ready = await service.is_ready()
    state = {"state": "READY"} if is_ready else {"state": "UNAVAILABLE", "reason": "The server takes no calls now"}
    return [{"name": name, "version": VERSION} | state for name in _names(service) if is_ready or not only_ready]


def statistics(service: Service, name: str, version: str) -> Json:
    """Returns the statistics of one model, or of all if none is named."""
    names = [Model.find(service, name, version).name] if name else _names(service)
    by_model = ServerState.of(service).statistics
    return {"model_stats": [{"name": each, "version": VERSION} | by_model[each].to_json() for each in names]}


def _names(service: Service) -> list[str]:
    return sorted({*FORMS, *_fastertransformer_names(service)})


def _fastertransformer_names(service: Service) -> set[str]:
    return {"fastertransformer", service.settings.fastertransformer_alias or "fastertransformer"}


@dataclass(frozen=True)
class Model:
    """One model of the repository: a name, and the forms in which it can be called."""

    service: Service
    name: str
    forms: list[Form]

    @classmethod
    def find(cls, service: Service, name: str, version: str) -> "Model":
        """Returns the model of this name and version, or raises NotFoundError."""
        main = fastertransformer.GPT if continues_prompt(service.model) else fastertransformer.T5
        models = dict(FORMS)
        for alias in _fastertransformer_names(service):
            others = [form for form in models.get(alias, []) if form is not ids.FORM]  # it has `input_ids` too
            models[alias] = [*others, main, fastertransformer.OLD]
        if name not in models or version not in ("", VERSION):
            asked = f"{name!r:.200}" + (f" version {version!r:.20}" if version else "")
            raise NotFoundError(f"Request for unknown model: {asked} is not found; these are: {', '.join(models)}")
        return cls(service, name, models[name])

    def form_for(self, names: Collection[str]) -> Form:
        """Returns the form whose first input is among these names, or else the model's first form."""
        return next((form for form in self.forms if form.inputs[0].name in names), self.forms[0])

    async def infer(self, inference: Inference, given: Tensors, wanted: list[str]) -> AsyncIterator[Reply]:
        """Checks the inputs, runs their form, and yields replies with the `wanted` outputs, or by default all."""
        form, state = self.form_for(given), inference.state
        with state.statistics[self.name].counting(inference.timer), state.stops.listening(inference.stop):
            form.check(given)
            inference.timer.batch_size = len(given[form.inputs[0].name])
            known = [field.name for field in form.outputs]
            if unknown := [name for name in wanted if name not in known]:
                raise InvalidArgumentError(
                    f"output {unknown[0]!r:.100} is unexpected; these are known: {', '.join(known)}"
                )
            async for outputs, is_final in form.run(inference, given):
                inference.timer.end_phase("compute_infer")
                chosen = {name: outputs[name] for name in dict.fromkeys(wanted or known) if name in outputs}
                yield Reply(chosen, is_final)
                inference.timer.end_phase("compute_output")

    def metadata(self) -> Json:
        def tensor(field: Field) -> Json:
            return {"name": field.name, "datatype": field.datatype, "shape": [-1, *field.dims]}

        tensors = {side: list(map(tensor, self._fields(side))) for side in ("inputs", "outputs")}
        return {"name": self.name, "versions": [VERSION], "platform": "tokenloom"} | tensors

    def config(self) -> Json:
        def tensor(field: Field) -> Json:
            data_type = f"TYPE_{field.datatype.replace('BYTES', 'STRING')}"
            return {"name": field.name, "data_type": data_type, "dims": list(field.dims)}

        return {
            "name": self.name,
            "platform": "tokenloom",
            "max_batch_size": self.service.settings.max_rows,
            "input": [tensor(field) | {"optional": field.optional} for field in self._fields("inputs")],
            "output": list(map(tensor, self._fields("outputs"))),
            "model_transaction_policy": {"decoupled": not self.name.endswith("processing")},
        }

    def _fields(self, side: str) -> list[Field]:
        """Returns the "inputs" or "outputs" of all the forms. Those that the first form lacks are marked optional."""
        found: dict[str, Field] = {field.name: field for field in getattr(self.forms[0], side)}
        others = (field._replace(optional=True) for form in self.forms[1:] for field in getattr(form, side))
        return [*found.values(), *(field for field in others if field.name not in found)]
