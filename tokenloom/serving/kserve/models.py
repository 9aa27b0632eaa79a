"""The models that a client can name, over HTTP and gRPC alike. All of them are served by the one executor."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from importlib import import_module

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.serving.common.errors import NotFoundError
from tokenloom.serving.common.service import Service
from tokenloom.serving.common.web import Json
from tokenloom.serving.kserve import ensemble, fastertransformer, tensorrt_llm
from tokenloom.serving.kserve.forms import Field, Form, Reply
from tokenloom.serving.kserve.tensors import Tensors
from tokenloom.text.prompts import continues_prompt

VERSION = "1"


def server_metadata() -> Json:
    extensions = ["binary_tensor_data", "model_configuration", "generate"]
    return {"name": "tokenloom", "version": import_module("tokenloom").__version__, "extensions": extensions}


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
        models = {
            "preprocessing": [ensemble.PREPROCESSING],
            "postprocessing": [ensemble.POSTPROCESSING],
            "ensemble": [ensemble.ENSEMBLE, tensorrt_llm.FORM],
            "tensorrt_llm_bls": [tensorrt_llm.FORM],
        }
        for alias in {"fastertransformer", service.settings.fastertransformer_alias or "fastertransformer"}:
            models[alias] = [*models.get(alias, []), main, fastertransformer.OLD]
        if name not in models or version not in ("", VERSION):
            asked = f"{name!r:.200}" + (f" version {version!r:.20}" if version else "")
            raise NotFoundError(f"Request for unknown model: {asked} is not found; these are: {', '.join(models)}")
        return cls(service, name, models[name])

    def form_for(self, names: Collection[str]) -> Form:
        """Returns the form whose first input is among these names, or else the model's first form."""
        return next((form for form in self.forms if form.inputs[0].name in names), self.forms[0])

    async def infer(self, given: Tensors, wanted: list[str], *, is_decoupled: bool) -> AsyncIterator[Reply]:
        """Checks the inputs, runs their form, and yields replies with the `wanted` outputs, or with all if none is
        named.
        """
        form = self.form_for(given)
        form.check(given)
        known = [field.name for field in form.outputs]
        if unknown := [name for name in wanted if name not in known]:
            raise InvalidArgumentError(f"output {unknown[0]!r:.100} is unexpected; these are known: {', '.join(known)}")
        async for outputs, is_final in form.run(self.service, given, is_decoupled):
            yield Reply({name: outputs[name] for name in dict.fromkeys(wanted or known) if name in outputs}, is_final)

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
