"""`Completion`, which generates one client's prompts."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import Self

from tokenloom.bindings.djl.body import Body
from tokenloom.text.llm import LLM
from tokenloom.text.prompts import continues_prompt
from tokenloom.text.result import GenerationResult

Step = list[str]  # the new text of every prompt


class Completion:
    """Starts a generation for each prompt of a body. Leaving its `with` aborts those that have not finished."""

    def __init__(self, llm: LLM, body: Body) -> None:
        self.is_streamed = body.is_streamed
        is_echoed = body.return_full_text
        if is_echoed is None:
            is_echoed = continues_prompt(llm.executor.model_info) and not body.is_streamed
        self._echoes = [prompt if is_echoed else "" for prompt in body.prompts]
        self._results: list[GenerationResult] = []
        with ExitStack() as started:
            for prompt, params in zip(body.prompts, body.params, strict=True):
                self._results.append(llm.generate_async(prompt, params, body.is_streamed))
                started.callback(_abort_if_open, self._results[-1])
            self._started = started.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._started.close()

    @property
    def is_finished(self) -> bool:
        return all(result.finished for result in self._results)

    def whole(self) -> list[dict[str, str]]:
        """Waits for the end, and returns the reply."""
        texts = self._after_echoes([result.result().outputs[0].text for result in self._results])
        return [{"generated_text": text} for text in texts]

    async def whole_async(self) -> list[dict[str, str]]:
        for result in self._results:
            await result
        return self.whole()

    def steps(self) -> Iterator[Step]:
        while not self.is_finished:
            step = ["" if each.finished else next(iter(each)).outputs[0].text_diff for each in self._results]
            yield self._after_echoes(step)

    async def steps_async(self) -> AsyncIterator[Step]:
        while not self.is_finished:
            step = ["" if each.finished else (await anext(aiter(each))).outputs[0].text_diff for each in self._results]
            yield self._after_echoes(step)

    def _after_echoes(self, texts: list[str]) -> list[str]:
        """Puts each prompt's echo before its text, the first time that it is called."""
        echoes, self._echoes = self._echoes, [""] * len(texts)
        return [echo + text for echo, text in zip(echoes, texts, strict=True)]


def _abort_if_open(result: GenerationResult) -> None:
    if not result.finished:
        result.abort()
