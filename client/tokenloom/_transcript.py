"""What a stream has delivered, and so how to ask for the rest."""

from __future__ import annotations

from tokenloom.v1 import generation_pb2 as pb


class Transcript:
    """`request` always asks for what has not come yet. It is updated in place."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self.request = request
        self._begun = False
        self._ended: set[int] = set()

    @property
    def complete(self) -> bool:
        return len(self._ended) == max(self.request.n, 1)

    def add(self, message: pb.GenerateStreamResponse) -> bool:
        """Whether the message is new: a resumed stream repeats the end of each choice that had ended."""
        if message.index in self._ended:
            return False
        resume = self.request.resume
        if not self._begun:
            self._begun = True
            self.request.seed = message.details.seed
            resume.fingerprint = resume.fingerprint or message.details.fingerprint
        while len(resume.choices) <= message.index:
            resume.choices.add()
        resume.choices[message.index].ids.extend(message.token_ids)
        if message.finish_reason:
            self._ended.add(message.index)
        return True
