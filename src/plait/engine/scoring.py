"""`score` and `rerank`. Each gives the replies to wait for, and what then makes its result of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from plait.config.pooling import label_count, scores_by_sigmoid
from plait.engine.calls import generate_call, is_list, refuse_unknown
from plait.engine.encoding import encode_call, unit
from plait.engine.intake import COMMON_KEYWORDS, MAX_LOGPROBS, Intake
from plait.engine.quota import within
from plait.engine.reply import Reply
from plait.engine.results import Result
from plait.protocol.errors import RequestError, checked, shown, unwrapped

_Labels = Annotated[list[int], msgspec.Meta(min_length=1, max_length=MAX_LOGPROBS)]


@dataclass(frozen=True)
class Scores:
    scores: list[list[float]]  # for each item, of each label
    prompt_tokens: int
    cached_tokens: int


def score_call(
    intake: Intake, query: Any, items: Any, labels: Any, softmax: Any, item_first: Any, keywords: Mapping[str, Any]
) -> tuple[list[Reply], Callable[[], Scores]]:
    spec, as_text = intake.spec, isinstance(query, str)
    refuse_unknown(keywords, (*COMMON_KEYWORDS, *["truncate"] * (spec.task == "classify")))
    if spec.task == "embed":
        raise RequestError("This model is loaded for embeddings, and has nothing to score with; use encode or rerank.")
    softmax = checked("apply_softmax", softmax, bool, RequestError)
    pairs = _pairs(query, items, checked("item_first", item_first, bool, RequestError))
    if not (as_text or spec.causal):
        raise RequestError("An encoder's pair needs its special tokens and token types; give the query as text.")
    _charge_pairs(intake, pairs, as_text)
    joined = [first + second for first, second in pairs] if spec.causal else pairs
    text, ids = (joined, None) if as_text or not joined else (None, joined)
    read: Callable[[], NDArray[Any]]
    if spec.task == "classify":
        if labels is not None:
            raise RequestError("A classifier scores its own classes; leave out label_token_ids.")
        encoding = encode_call(intake, text, ids, None, keywords)
        replies, read = encoding.queue, encoding.vectors
    else:
        if labels is None:
            raise RequestError("score needs label_token_ids: the tokens whose probability after each item is wanted.")
        asked = {"return_logprob": True, "token_ids_logprob": checked("label_token_ids", labels, _Labels, RequestError)}
        params = {"max_new_tokens": 1, "temperature": 0}
        replies = generate_call(intake.plain(), text, ids, params, {**keywords, **asked}, stream=False).replies

        def read() -> NDArray[Any]:
            return np.array([[value for value, _ in reply.logprobs[0].chosen] for reply in replies])

    def result() -> Scores:
        values = read()
        if softmax and spec.task == "classify" and values.shape[1] == 1:
            values = _sigmoid(values)
        elif softmax and replies:
            values = np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))
        elif spec.task != "classify":
            values = np.exp(values)
        counts = (sum(len(reply.request.prompt) for reply in replies), sum(reply.cached_tokens for reply in replies))
        return Scores(values.tolist(), *counts)

    return replies, result


def rerank_call(
    intake: Intake, query: Any, documents: Any, top_n: Any, return_documents: Any, keywords: Mapping[str, Any]
) -> tuple[list[Reply], Callable[[], list[Result]]]:
    refuse_unknown(keywords, (*COMMON_KEYWORDS, "truncate"))
    spec, query = intake.spec, checked("query", query, str, RequestError)
    documents = checked("documents", documents, list[str], RequestError)
    top_n = checked("top_n", top_n, Annotated[int, msgspec.Meta(ge=1)] | None, RequestError)
    return_documents = checked("return_documents", return_documents, bool, RequestError)
    if spec.task == "generate":
        raise RequestError(
            "rerank needs a cross-encoder or an embedding model; for one that answers yes or no, use score."
        )
    crosses = spec.task == "classify"
    if crosses and (labels := label_count(spec.fields)) != 1:
        raise RequestError(f"rerank needs a classifier with one output, and this one has {labels}; use score.")
    texts = [(query, document) for document in documents] if crosses else [query, *documents]
    if crosses:
        _charge_pairs(intake, texts, as_text=True)
    encoding = encode_call(intake, texts, None, None, keywords)
    sigmoid = crosses and scores_by_sigmoid(spec.folder, spec.fields)

    def result() -> list[Result]:
        vectors = encoding.vectors()
        scores = vectors.ravel() if crosses else unit(vectors[1:]) @ unit(vectors[:1])[0]
        best = np.argsort(-scores, kind="stable")[:top_n].tolist()  # before a sigmoid makes large ones equal
        values = (_sigmoid(scores) if sigmoid else scores).tolist()
        return [
            {"score": values[index], "document": documents[index] if return_documents else None, "index": index}
            for index in best
        ]

    return encoding.queue, result


def _charge_pairs(intake: Intake, pairs: Sequence[Any], as_text: bool) -> None:
    """Before the query is copied or tokenized for each item, which a short request could ask for gigabytes of."""
    if intake.quota:
        size = sum(len(first) + len(second) for first, second in pairs)
        within(size, "characters in pairs of query and item" if as_text else "prompt tokens", intake.quota)


def _sigmoid(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def _pairs(query: Any, items: Any, item_first: bool) -> list[Any]:
    """Of texts, or of lists of ids."""
    items = unwrapped(items)
    if isinstance(query, str):
        items = checked(
            "With a query of text, items", [items] if isinstance(items, str) else items, list[str], RequestError
        )
    elif is_list(unwrapped(query)):
        query = checked("query", query, list[int], RequestError)
        items = checked("With a query of token ids, items", items, list[list[int]], RequestError)
    else:
        raise RequestError(f"query must be text or token ids, not {shown(query)}.")
    return [(item, query) if item_first else (query, item) for item in items]
