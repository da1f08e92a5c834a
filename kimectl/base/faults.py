"""Values that only the data of a call can show to be unusable. Kernels and references report them alike."""

from enum import IntEnum

# A kernel's report is three i64: a kind, the value and its limit.
RECORD_BYTES = 24


class Fault(IntEnum):
    """Stored cubins hold these numbers, as kernels/common/faults.cuh spells them."""

    ID_OUTSIDE = 1
    BAD_END = 2
    SEQUENCE_TOO_LONG = 3
    INEXACT_INTEGER = 4
    PAGE_OUTSIDE = 5
    LENGTH_TOO_SHORT = 6
    LENGTH_PAST_TABLE = 7
    BAD_LOGITS = 8
    BAD_SAMPLING = 9
    # No kernel writes this. It is how the id 2^53 is read, since an i64 result saturates there.
    SATURATED = 10

    def message(self, value: int, limit: int) -> str:
        if self is Fault.ID_OUTSIDE and value == 2**53:
            return Fault.SATURATED.message(value, limit)
        return {
            Fault.ID_OUTSIDE: f"the id {value} is outside its table, which has {limit} rows",
            Fault.BAD_END: f"a sequence ends at {value}, but `ends` must not fall, nor leave 0 to {limit}",
            Fault.SEQUENCE_TOO_LONG: f"a sequence has {value} tokens, but its bias covers {limit}",
            Fault.INEXACT_INTEGER: f"the i64 value {value} is past 2^53, the most that a line holds exactly",
            Fault.PAGE_OUTSIDE: f"the page {value} is outside the cache, which has {limit} pages",
            Fault.LENGTH_TOO_SHORT: f"a sequence's length is {value}, but must count its {limit} new tokens",
            Fault.LENGTH_PAST_TABLE: f"a sequence has {value} tokens, but the page table holds {limit}",
            Fault.BAD_LOGITS: f"row {value} of the logits has a NaN, or only -inf, so it gives no id",
            Fault.BAD_SAMPLING: f"row {value} has a negative temperature or top_k, or a top_p outside 0 to 1",
            Fault.SATURATED: "an i64 result has reached 2^53, past which a plan cannot compute it exactly",
        }[self]
