"""An HSM for tests, which counts its keys and its uses."""

from keymgmt.hsm import HsmError
from keymgmt.hsm.openssl import OpensslHsm, OpensslKey


class Hsm(OpensslHsm):
    """Knows which volatile keys are alive, and fails after `uses_left` operations."""

    def __init__(self):
        super().__init__({}, None)
        self.alive, self.uses_left, self.uses = set(), None, 0

    def import_key(self, material, use):
        self.alive.add(key := Key(self, material, use))
        return key

    def load(self, record, use):
        return Key(self, bytes.fromhex(record), use, stored=True)


class Key(OpensslKey):
    def __init__(self, hsm, material, use, stored=False):
        super().__init__(material)
        self.hsm, self.use, self.stored = hsm, use, stored

    def cmac(self, data):
        self.check()
        return super().cmac(data)

    def wrap(self, key):
        self.check()
        key.check()
        return super().wrap(key)

    def unwrap(self, wrapped, use, *, exportable=False):
        self.check()
        return self.hsm.import_key(super().unwrap(wrapped, use).export(), use)

    def destroy(self):
        self.hsm.alive.remove(self)

    def check(self):
        assert self.stored or self in self.hsm.alive
        self.hsm.uses += self.stored
        if self.hsm.uses_left is not None:
            self.hsm.uses_left -= 1
            if self.hsm.uses_left < 0:
                raise HsmError("gone")
