"""An engine for Ray Data's `map_batches`."""

import asyncio
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from plait.batch.worker import start_engine
from plait.config.engine import EngineConfig
from plait.engine.calls import chat_call, generate_call
from plait.engine.encoding import encode_call
from plait.protocol.errors import ConfigError, RequestError, shown, unwrapped
from plait.protocol.params import SamplingParams


class Predictor:
    """Adds each row's answer to a batch. docs/batch.md has its columns; `options` are those of `plait.Engine`."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        prompt_column: str = "prompt",
        sampling_params: Mapping[str, Any] | None = None,
        raw: bool = False,
        **options: Any,
    ) -> None:
        if SamplingParams.parse(sampling_params).n > 1:
            raise ConfigError("A row gets one answer, so n must be 1; repeat the row instead.")
        self._column, self._params, self._raw = prompt_column, sampling_params, raw
        self._frontend = start_engine(EngineConfig.parse({"model_path": model_path, **options}))
        weakref.finalize(self, self._frontend.close)
        self._generates = self._frontend.spec.task == "generate"
        if not self._generates and (sampling_params or raw):
            raise ConfigError("This model predicts no tokens; leave out sampling_params and raw.")
        # A wrong argument shows here, and not as every row's error.
        trial = self._call("a")
        self._blank: dict[str, Any] = {"generated_text": "", "finish_reason": ""}
        if not self._generates:  # a column of vectors needs one width
            list(self._frontend.streams.updates(trial.replies))
            self._blank = {"embedding": np.full_like(trial.vectors()[0], np.nan)}

    async def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise ConfigError("A batch must be a dictionary of columns; leave out batch_format.")
        if self._column not in batch:
            raise ConfigError(f"There is no column {shown(self._column)} in {shown(list(batch))}; give prompt_column.")
        answers = await asyncio.gather(*map(self._answer, batch[self._column]))
        return {**batch, **{name: [answer[name] for answer in answers] for name in (*self._blank, "error")}}

    async def _answer(self, prompt: Any) -> dict[str, Any]:
        try:
            call = self._call(unwrapped(prompt))
            await self._frontend.streams.finish(call.replies)
            if not self._generates:
                return {"embedding": call.vectors()[0], "error": ""}
            return {"generated_text": call.replies[0].text, "finish_reason": call.replies[0].finish, "error": ""}
        except RequestError as error:
            return {**self._blank, "error": str(error)}

    def _call(self, prompt: Any) -> Any:
        intake, chats = self._frontend.intake, self._generates and not self._raw
        if chats and isinstance(prompt, list):
            return chat_call(intake, [prompt], self._params, {}, False)
        if not isinstance(prompt, str):
            raise RequestError(f"A prompt must be text{' or a list of messages' * chats}, not {shown(prompt)}.")
        if chats:
            return chat_call(intake, [{"role": "user", "content": prompt}], self._params, {}, False)
        if self._raw:
            return generate_call(intake, prompt, None, self._params, {}, False)
        return encode_call(intake, prompt, None, None, {})
