"""A scope is everything, apart from the tokens, that decides what a block holds or who may reuse it."""

from typing import NamedTuple, Self

from tokenloom.api.kv_events import hash_bytes, hash_salt, pack_tokens
from tokenloom.messages.job import Job


class Scope(NamedTuple):
    """Names one tree of prefixes. It holds no path or address, so the same request has the same scope anywhere."""

    cache_salt: int | None = None
    lora_id: int | None = None
    adapter_digest: str = ""  # of its content, since a task id can be given to another adapter
    encoder_input: bytes = b""
    variant: str = ""  # tells apart the tables of one request whose keys differ for the same tokens

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.cache_salt, job.lora_id, _adapter_digest(job), pack_tokens(job.encoder_input))

    def with_variant(self, variant: str) -> Self:
        return self._replace(variant=variant)

    @property
    def salt_hash(self) -> int | None:
        return None if self.cache_salt is None else hash_salt(self.cache_salt)

    @property
    def root_hash(self) -> int:
        """The hash that a prompt's first block follows. A router can work it out if a salt is all that is set."""
        if self == Scope(self.cache_salt):
            return self.salt_hash or 0
        names = f"{self.salt_hash} {self.lora_id} {self.adapter_digest} {self.variant}\n"
        return hash_bytes(names.encode() + self.encoder_input)


def _adapter_digest(job: Job) -> str:
    """Returns a digest of the job's adapter. A PEFT adapter's identity will not do, since it includes the folder."""
    if job.adapter_file and job.adapter_file.is_peft:
        return "-".join(str(file.checksum) for file in job.adapter_file.files)
    return job.adapter.identity if job.adapter else ""
