"""An E2E plug-in: a counter in the low nibble of the last byte but one, and a sum in the last byte.

The sum is of the id's bytes, the length and all other bytes. Several makers use one like it.
"""


class Sum8:
    counter_values = 16

    def __init__(self, can_id, options):
        self._start = sum((can_id & 0x1FFF_FFFF).to_bytes(4))

    def protect(self, data, counter):
        covered = data[:-2] + bytes([(data[-2] & 0xF0) | counter])
        return covered + bytes([(self._start + len(data) + sum(covered)) % 256])

    def counter(self, data):
        return data[-2] & 0x0F
