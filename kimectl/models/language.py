"""A language model: logits, generated ids and text, and the step that they are made of."""

import reprlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.parameters import BY_NAME, FLAG, Kind, expect
from kimectl.importers.card import Packing
from kimectl.models.answers import Answer, Pieces
from kimectl.models.batches import OnHost, Outputs, Sequences
from kimectl.models.model import Model
from kimectl.models.prompts import Prompter, as_prompts, checked_ids, is_chat
from kimectl.models.sampling import COUNT, checked_sampling
from kimectl.models.scheduler import Request, Scheduler
from kimectl.models.steps import CachedSequence, Limits, Step, Stepper
from kimectl.runtime.loaded import LoadedPlan

_USUAL_NEW_TOKENS = 256
_NUMBERS = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
_MOST = COUNT.or_none()
_VARIABLES = BY_NAME.or_none()
_LOGITS = Kind("None, 'last' or 'all'", lambda value: value is None or str(value) in ("last", "all"))
_FEEDS = Kind(
    "a dict of sequences, each with its new ids",
    lambda value: isinstance(value, Mapping) and bool(value) and {*map(type, value)} == {CachedSequence},
)


class LanguageModel(Model):
    """Any number of threads may use it at once, and their prompts then share its steps."""

    def __init__(self, plan: LoadedPlan, limits: Limits) -> None:
        super().__init__(plan)
        self._limits, self._prompts = limits, Prompter(plan.name, plan.assets, limits)
        self._stepper = stepper = Stepper(plan, limits)
        self._scheduler = Scheduler(stepper)
        self.context_tokens, self.cache_tokens = limits.longest, stepper.pages * limits.page_size
        self.step_tokens, self.step_sequences, self.page_size = limits.tokens, limits.rows, limits.page_size
        self._room = limits.longest if stepper.pages >= limits.held else self.cache_tokens
        packing = replace(self._carried.card.packing, longest=limits.longest, hole_span=limits.narrowest)
        self._batches = _Scored(self._scheduler, stepper, packing, self._room)
        stepper.ring.warm(**plan.buckets[-1])  # an arena that grew later would drop the graphs

    def generate(
        self,
        prompts: Any,
        max_new_tokens: Any = None,
        *,
        temperature: Any = None,
        top_k: Any = None,
        top_p: Any = None,
        seed: Any = None,
        stop: Any = None,
        stream: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Any:
        """Continues a prompt, or each of a list: ids with the new ids, and a text or a chat with text.

        It is greedy unless given a `temperature`. The five numbers may be lists, with one for each prompt.
        `stream` gives an iterator of new ids or pieces of text, or for a list of prompts of (index, piece).
        """
        expect(FLAG, stream=stream)
        items, alone = as_prompts(prompts)
        answers = self.answers(
            items,
            stop,
            stream,
            variables,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        if stream:
            return self._streamed(answers, alone)
        with closing(self.news(answers)) as news:
            for answer in news:
                answer.read()
        return answers[0].result if alone else [answer.result for answer in answers]

    def answers(
        self, prompts: Sequence[Any], stop: Any, stream: bool, variables: Any = None, **numbers: Any
    ) -> list[Answer]:
        """Checks what `generate` was given, and runs nothing."""
        expect(_VARIABLES, variables=variables)
        prompter, answers = self.prompter, []
        stop_ids, stop_texts = prompter.stops(stop)
        columns = (_for_each(len(prompts), name, numbers.get(name)) for name in _NUMBERS)
        for index, (prompt, most, *drawing) in enumerate(zip(prompts, *columns, strict=True)):
            ids = prompter.ids(prompt, name := f"prompt {index}", variables)
            most = self._new_tokens(name, len(ids), most)
            streams = stream or bool(stop_texts)
            request = Request(index, ids, most, checked_sampling(*drawing), stop_ids, streams)
            is_text, pieces = isinstance(prompt, str) or is_chat(prompt), None
            if is_text or stop_texts:
                pieces = Pieces(prompter.decode, [] if is_chat(prompt) else ids[-16:].tolist())
            answers.append(Answer(request, is_text, pieces, stop_texts))
        return answers

    def news(self, answers: Sequence[Answer]) -> Generator[Answer, None, None]:
        """Runs them, and gives one whenever it may have more to read. Closing this cancels them."""
        with closing(self._scheduler.run([each.request for each in answers if each.request.most])) as news:
            for request in news:
                yield answers[request.index]

    def tokenize(self, texts: Any, pairs: None = None, *, variables: Any = None) -> list[list[int]]:  # type: ignore[override]
        """The ids that `generate` starts from, for each text or chat."""
        if pairs is not None:
            raise InputError(f"{self.plan.name} takes no pairs of texts")
        expect(_VARIABLES, variables=variables)
        items, prompter = as_prompts(texts)[0], self.prompter
        return [prompter.ids(each, f"prompt {index}", variables).tolist() for index, each in enumerate(items)]

    def decode(self, ids: Any) -> str:
        """Their text, without the special tokens."""
        return self.prompter.decode(checked_ids(ids, "ids", self._limits.vocabulary).tolist())

    @property
    def stop_ids(self) -> frozenset[int]:
        """Those that end an answer, by the model's folder."""
        return self.prompter.stop_ids

    def sequence(
        self, *, temperature: Any = None, top_k: Any = None, top_p: Any = None, seed: Any = None
    ) -> CachedSequence:
        """An empty sequence for `step`, whose ids are drawn as `generate` draws them."""
        return CachedSequence(self._stepper, checked_sampling(temperature, top_k, top_p, seed))

    def step(self, feeds: Mapping[CachedSequence, Any], logits: str | None = None) -> Step:
        """Feeds each sequence its new ids, or for None the id that its last step chose, in one call.

        It does not wait, unless `logits` asks for those of each one's "last" token or of "all" its new ones.
        """
        expect(_FEEDS, step=feeds)
        expect(_LOGITS, logits=logits)
        given: dict[CachedSequence, Array | None] = dict.fromkeys(feeds)
        for index, (sequence, ids) in enumerate(feeds.items()):
            if ids is not None:
                listed = [ids] if isinstance(ids, Integral) else ids
                given[sequence] = ids = checked_ids(listed, f"sequence {index}", self._limits.vocabulary)
                if not len(ids):
                    raise InputError(f"sequence {index} has no new ids; leave it out of the step")
        with self._stepper.lock:
            self._scheduler.tidy()
            return self._stepper.step(given, logits)

    @property
    def free_tokens(self) -> int:
        """The room in the pages that no sequence holds."""
        with self._stepper.lock:
            self._scheduler.tidy()
            return self._stepper.free_pages() * self.page_size

    def warm(self) -> None:
        """Builds every bucket's graph now, and not in the first step that needs it."""
        with self._stepper.lock:
            self._stepper.ring.warm()

    def close(self) -> None:
        super().close()
        with self._stepper.lock:
            self._stepper.ring.close()

    @property
    def prompter(self) -> Prompter:
        if self._prompts.assets is not (assets := self.plan.assets):
            self._prompts = Prompter(self.plan.name, assets, self._limits)
        return self._prompts

    def _streamed(self, answers: Sequence[Answer], alone: bool) -> Generator[Any, None, None]:
        with closing(self.news(answers)) as news:
            for answer in news:
                for each in answer.read():
                    yield each if alone else (answer.request.index, each)

    def _new_tokens(self, prompt: str, length: int, most: Any) -> int:
        expect(_MOST, max_new_tokens=most)
        if not length:
            raise InputError(f"{prompt} has no tokens, so there is nothing to continue")
        new = max(1, min(_USUAL_NEW_TOKENS, self._room - length)) if most is None else int(most)
        if length + new <= self._room:
            return new
        name, left = self.plan.name, self._room - length
        advice = f"shorten it, or ask for at most {left} new tokens" if left > 0 else "shorten it"
        if length + new > self.context_tokens:
            cause = f"{name} has positions for {self.context_tokens}"
        else:
            cause = f"the cache of {name} holds {self.cache_tokens}"
            advice = f"load it with a larger cache_tokens, or {advice}"
        raise InputError(f"{prompt} has {length} tokens and may gain {new}, but {cause}; {advice}")


class _Scored(Sequences):
    """A padded batch's logits. Each row passes through the cache, in turn with the prompts of `generate`."""

    def __init__(self, scheduler: Scheduler, stepper: Stepper, packing: Packing, room: int) -> None:
        super().__init__(stepper.plan, packing)
        self._scheduler, self._limits, self._room = scheduler, stepper.limits, room
        self._by_token = [each for each in stepper.plan.outputs if each.name == "logits"]

    def run(self, given: Mapping[str, Any], attention_mask: Any) -> Outputs:
        if "token_type_ids" in given:
            raise InputError(f"{self._plan.name} takes no token_type_ids")
        return super().run(given, attention_mask)

    def _packed(self, arrays: Mapping[str, Any], starts: Array, place: OnHost, ends: Any) -> Outputs:
        limits, name, lengths = self._limits, self._plan.name, np.diff(starts)
        ids = checked_ids(arrays["input_ids"], "input_ids", limits.vocabulary)
        positions = OnHost().read(arrays["position_ids"], "position_ids")
        if len(outside := positions[(positions < 0) | (positions >= limits.longest)]):
            raise InputError(f"position_ids has {outside[0]}, but {name} has positions for {limits.longest}")
        if lengths.max(initial=0) > self._room:
            raise InputError(
                f"a sequence has {lengths.max()} tokens, but the cache of {name} holds {self._room}; "
                "load it with a larger cache_tokens"
            )
        logits = np.empty((len(ids), limits.vocabulary), self._by_token[0].dtype.numpy)
        requests = [
            Request(index, ids[part], positions=positions[part], logits=logits[part])
            for index, part in enumerate(map(slice, starts[:-1], starts[1:]))
            if lengths[index]
        ]
        with closing(self._scheduler.run(requests)) as news:
            for _ in news:
                pass
        return {"logits": place.read(logits, "logits")}


def _for_each(count: int, name: str, given: Any) -> Sequence[Any]:
    value = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(value, list | tuple | range):
        return [value] * count
    if len(value) != count:
        raise InputError(
            f"{name} is {reprlib.repr(value)}; give one value, or one for each of {count} prompts"
        )
    return value
