"""How much an engine holds, settled once the device's memory is known."""

import msgspec

MAX_DRAFTS = 62  # a verify row's ancestors fit one signed 64-bit mask
SLACK = 2 * (MAX_DRAFTS + 2)  # positions past a request's end that steps already queued may still reach


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    slabs: int  # for state; the arena has one more, which holds the null pages
    rows: int  # requests that run at once
    step_tokens: int  # the budget of one step
    request_tokens: int  # the longest request, prompt and output together
    drafts: int = 0  # tokens that a decode row verifies beside its own
