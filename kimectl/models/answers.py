"""From a request's new ids to its result: text a piece at a time, and the texts that stop it."""

from collections.abc import Callable, Iterable, Sequence

from kimectl.models.scheduler import Request

_UNFINISHED = "\ufffd"  # what decoding gives for the first bytes of a character
_LONGEST_CONTEXT = 8  # tokens


class Pieces:
    """The text of ids that come a few at a time. What a token reads as depends on the one before it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode, self._pending = decode, list[int]()
        tails = (prompt[-count:] for count in range(1, _LONGEST_CONTEXT + 1))
        self._before = next(
            (each for each in tails if (text := decode(each)) and _UNFINISHED not in text), []
        )

    def add(self, ids: Iterable[int], last: bool = False) -> str:
        """Unless they are the `last`, it holds back the ids of a character that is not yet whole."""
        pieces = []
        for each in ids:
            self._pending.append(each)
            if (text := self._text()) and not text.endswith(_UNFINISHED):
                pieces.append(text)
                self._before, self._pending = self._pending, []
        return "".join(pieces) + (self._text() if last and self._pending else "")

    def whole(self, ids: list[int]) -> str:
        """What `add` gives for all of them, mostly sooner."""
        self._pending = ids
        text, self._pending = self._text(), []
        return self.add(ids, last=True) if _UNFINISHED in text else text

    def _text(self) -> str:
        before, text = self._decode(self._before), self._decode(self._before + self._pending)
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)


class Answer:
    """A request's result, as far as its caller has read it. Stop texts need `pieces`, as a text does."""

    def __init__(
        self, request: Request, is_text: bool, pieces: Pieces | None, stop_texts: Sequence[str]
    ) -> None:
        self.request, self._is_text, self._pieces, self._stop_texts = request, is_text, pieces, stop_texts
        self.ids, self.text = list[int](), ""
        self.ended_by: str | None = None  # "stop" or "length"
        self._held = ""  # text that may turn out to start a stop text

    @property
    def result(self) -> str | list[int]:
        return self.text if self._is_text else self.ids

    def read(self) -> Sequence[int | str]:
        """What the result has gained: ids, or at most one piece of text."""
        if self.ended_by:
            return []
        # Another thread may add to the request meanwhile, so its end is read before its ids.
        request, piece = self.request, ""
        ended, ids = request.ended, request.new[len(self.ids) :]
        stopped = bool(ids) and ids[-1] in request.stop
        spoken, last = ids[:-1] if stopped else ids, ended or stopped
        if self._pieces and self._stop_texts:
            piece, count = self._until_stop(self._pieces, spoken, last)
            if count:
                ids, stopped = ids[:count], True
                request.cancel()
        elif self._pieces:
            piece = self._pieces.whole(spoken) if last and not self.ids else self._pieces.add(spoken, last)
        self.ids += ids
        self.text += piece
        self.ended_by = "stop" if stopped else "length" if ended else None
        if not self._is_text:
            return ids
        return [piece] if piece else []

    def _until_stop(self, pieces: Pieces, ids: list[int], last: bool) -> tuple[str, int]:
        """The text that can be given, and how many of the ids it took to complete a stop text, or else 0."""
        text, stops = self._held, self._stop_texts
        for count in range(1, len(ids) + 1 + last):
            text += pieces.add(ids[count - 1 : count], last=count > len(ids))
            if places := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(places)], count
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        cut = len(text) if last else next(doubtful, len(text))
        self._held = text[cut:]
        return text[:cut], 0
