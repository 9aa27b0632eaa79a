"""What the caller sends to restarted ranks in place of their first command."""

from tokenloom.messages.commands import Setup
from tokenloom.messages.identity import ModelIdentity


class Reload(Setup):
    """Tells a rank to load exactly the model that the first start loaded."""

    identity: ModelIdentity
