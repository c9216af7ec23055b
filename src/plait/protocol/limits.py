"""How much an engine holds, settled once the device's memory is known."""

import msgspec

MAX_DRAFTS = 62  # a verify row's ancestors fit one signed 64-bit mask
MOST_RANKS = 64
SLACK = 2 * (MAX_DRAFTS + 2)  # positions past a request's end that steps already queued may still reach
GRAPHED_DECODES = 512  # tokens; above this a step is bound by arithmetic, and no draft is cheap
GRAPHED_PROMPTS = 1536  # tokens, and more where layers are so small that the host cannot launch them fast enough
PROMPT_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
SCORED_AT_ONCE = 128  # prompt positions; a whole prompt times the vocabulary would not fit
KEPT_STATES = MAX_DRAFTS + 2  # hidden states for each row of a prediction layer: more than it lags by, or a round has
EXPANDED_KEYS = 16384  # latents that a GPU turns into keys and values at a time, for prompts to attend to
WIDENED_FROM = 1024  # tokens of a step, from which a GPU widens a quantized matrix for the time of its product


class Drafts(msgspec.Struct, frozen=True, kw_only=True):
    """What a drafter may propose for one sequence in one step. The default is nothing."""

    depth: int = 0
    most: int = 0  # tokens to verify beside the sequence's own
    branches: int = 1  # nodes that each level continues from; 1 makes a chain
    adaptive: bool = False  # whether the depth may be less, if that is faster
    stateful: bool = False  # whether the drafter has state in the arena, which it must bring up to date
    reach: int = 1 << 62  # no draft lies past this position

    def count(self, depth: int) -> int:
        """Of the drafts that are verified at this depth."""
        return self.most if depth == self.depth else min(self.most, depth * self.branches)

    def expanded(self, depth: int) -> int:
        """Nodes that the drafter itself runs, the root among them."""
        return 1 + (depth - 1) * self.branches if depth else 0

    @property
    def nodes(self) -> int:
        return max(1 + self.most, self.expanded(self.depth))


class MemoryUse(msgspec.Struct, frozen=True):
    """In bytes."""

    free: int = 0  # before loading, of what the engine may take
    weights: int = 0
    working: int = 0
    cache: int = 0


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    slabs: int  # for state; the arena has one more, which holds the null pages
    rows: int  # requests that run at once
    step_tokens: int  # the budget of one step
    short_step_tokens: int = 1 << 62  # what prompts fill a step up to while streams wait for it
    request_tokens: int  # the longest request, prompt and output together
    drafts: Drafts = Drafts()
    graphed_tokens: int = GRAPHED_PROMPTS  # the largest step with prompts that a graph is sure to serve
    graphed_keys: int = 1 << 62  # no graph serves a step whose prompts' sequences are longer together
    graphed_kinds: tuple[bool, ...] = (False, True)  # by whether a step has prompts, those that may be captured
    memory: MemoryUse = MemoryUse()

    @property
    def decode_tokens(self) -> int:
        """The most that a step's decode and verify rows bring."""
        most = min(self.rows * (1 + self.drafts.most), self.step_tokens)
        return min(most, max(self.rows, GRAPHED_DECODES)) if self.drafts.adaptive else most
