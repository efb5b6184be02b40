"""What a node stores for its static keys, seen in what it sends and accepts after a restart."""

import hashlib
import math
from functools import partial

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from secoc.core.counters import CounterStore
from secoc.core.freshness import Freshness, SendError
from secoc.core.single_counters import _Arrivals
from tests.ecu import Disk, Ecu
from tests.rig import key
from tests.support import STATIC, flipped, message, write_vehicle

SINGLE = STATIC + "messages.Door.data_id = 7\n"
TRIPS = 'profile = "autosar-3"\nkey = "k"\nmessages.Door.data_id = 7\nsync.master = "M"\n'
OWN_SYNC_KEY = TRIPS + 'sync.key = "s"\n'


@pytest.fixture
def vehicle(tmp_path):
    return lambda *files, **top: load_vehicle(write_vehicle(tmp_path, *files, **top))


def counter_of(frames):
    return frames[0][1][4]


def trip_of(syncs):
    return int.from_bytes(syncs[0][1][:3])


def fingerprint(name):
    return hashlib.sha256(key(name.encode().ljust(16)).cmac(b"")).hexdigest()[:16]


class TestSingleCounter:
    def test_it_is_filed_under_the_keys_fingerprint_and_the_data_id(self, vehicle):
        a = Ecu(vehicle(SINGLE), "A")
        a.send()
        assert a.disk.values == {f"{fingerprint('k')}/7/sent": 128}

    def test_right_aligned_freshness_needs_no_record_of_its_width(self, vehicle):
        a = Ecu(vehicle(SINGLE + 'freshness_align = "right"\nfreshness_full_bits = 36'), "A")
        a.send()
        assert list(a.disk.values) == [f"{fingerprint('k')}/7/sent"]

    def test_it_goes_on_under_a_renamed_key(self, vehicle):
        a = Ecu(vehicle(SINGLE), "A")
        a.send()
        a.station.close()
        renamed = Ecu(vehicle(SINGLE.replace('"k"', '"other"')), "A", a.disk, {"other": "k"})
        assert counter_of(renamed.send()) == 2

    def test_it_starts_afresh_under_a_new_value(self, vehicle):
        a = Ecu(vehicle(SINGLE), "A")
        a.send()
        a.station.close()
        assert counter_of(Ecu(a.vehicle, "A", a.disk, {"k": "new"}).send()) == 1

    def test_a_sender_that_becomes_a_receiver_refuses_its_own_old_frames(self, vehicle):
        a = Ecu(vehicle(SINGLE), "A")
        old = a.send()
        assert Ecu(vehicle(SINGLE, message(sender="B", receivers="A")), "A", a.disk).hear(*old) == []

    def test_a_receiver_that_becomes_a_sender_counts_on(self, vehicle):
        b = Ecu(vehicle(SINGLE), "B")
        b.hear(*Ecu(b.vehicle, "A").send())
        assert counter_of(Ecu(vehicle(SINGLE, message(sender="B", receivers="A")), "B", b.disk).send()) == 2

    @pytest.mark.parametrize(
        ("widths", "following"),
        [((12, 16), 17), ((12, 13), 3), ((12, 12), 2), ((16, 12), 2), ((15, 12), 2), ((12, 16, 16), 18)],
    )
    def test_with_more_bits_it_passes_what_its_old_frames_now_read_as(self, vehicle, widths, following):
        disk = Disk()
        for bits in widths:
            a = Ecu(vehicle(f"{SINGLE}freshness_full_bits = {bits}"), "A", disk)
            frames = a.send()
            a.station.close()
        assert counter_of(frames) == following

    def test_its_width_outlasts_a_power_cut_of_the_sender(self, vehicle):
        a = Ecu(vehicle(SINGLE + "freshness_full_bits = 9"), "A")
        a.send()  # reserves up to 7
        assert counter_of(Ecu(vehicle(SINGLE + "freshness_full_bits = 10"), "A", a.disk).send()) == 15

    def test_an_old_frame_is_not_fresh_to_a_receiver_with_more_bits(self, vehicle):
        b = Ecu(vehicle(SINGLE + "freshness_full_bits = 12"), "B")
        ((can_id, data, flags),) = Ecu(b.vehicle, "A").send()
        b.hear((can_id, data, flags))
        wider, shifted = vehicle(SINGLE + "freshness_full_bits = 16"), (can_id, b"data\x10" + data[5:], flags)
        assert Ecu(wider, "B").hear(shifted) == [b"data"]
        assert Ecu(wider, "B", b.disk).hear(shifted) == []


class TestCheckpoints:
    @pytest.fixture
    def a(self, vehicle):
        return Ecu(vehicle(SINGLE, top="stores.checkpoint_ms = 500"), "A")

    @pytest.fixture
    def b(self, a):
        return Ecu(a.vehicle, "B")

    def test_the_first_frame_of_a_run_is_stored_before_it_is_delivered(self, a, b):
        b.hear(*(first := a.send()))
        assert Ecu(b.vehicle, "B", b.disk).hear(*first) == []

    def test_a_receiver_that_starts_with_a_full_disk_delivers_nothing(self, a, b):
        b.disk.full = True
        assert b.hear(*a.send(), *a.send()) == []
        assert b.counts()["rejected"] == {"unavailable": 2}
        assert b.events[0].kind == "store_failed"

    def drive(self, a, b, frames, gap_s):
        sent = []
        for _ in range(frames):
            b.wait(gap_s)
            sent += a.send()
            assert b.hear(sent[-1]) == [b"data"]
        return sent

    def lost_after_a_power_cut(self, a, b, recorded):
        again = Ecu(b.vehicle, "B", b.disk)
        assert again.hear(*recorded) == []
        return next(lost for lost in range(1000) if again.hear(*a.send()))

    @pytest.mark.parametrize("frames", [1, 2, 30, 49, 50, 51, 500])
    def test_a_power_cut_repeats_nothing_and_costs_about_one_checkpoint(self, a, b, frames):
        assert self.lost_after_a_power_cut(a, b, self.drive(a, b, frames, 0.01)) <= 1.5 * min(frames, 50)

    @pytest.mark.parametrize(("frames", "gap_s"), [(30, 0.01), (3, 0.2)])
    def test_a_message_that_has_paused_loses_nothing(self, a, b, frames, gap_s):
        recorded = self.drive(a, b, frames, gap_s)
        for _ in range(8):
            b.wait(0.125)
        assert self.lost_after_a_power_cut(a, b, recorded) == 0

    def test_a_rare_message_loses_nothing(self, a, b):
        assert self.lost_after_a_power_cut(a, b, self.drive(a, b, 5, 0.5)) == 0

    def test_steady_traffic_takes_one_write_a_checkpoint(self, a, b):
        self.drive(a, b, 100, 0.01)
        before = b.disk.writes
        self.drive(a, b, 1000, 0.01)
        assert 18 <= b.disk.writes - before <= 20

    def test_so_do_slow_cyclic_messages(self, vehicle):
        a = Ecu(vehicle(SINGLE + "cycle_ms = 1000"), "A")
        b = Ecu(a.vehicle, "B")
        self.drive(a, b, 2, 1)
        b.disk.save_soon, b.disk.save = partial(CounterStore.save, b.disk), None  # no frame may wait for it
        for _ in range(5):
            for _ in range(3):
                b.wait(0.25)
            self.drive(a, b, 1, 0.25)

    def test_a_frame_waits_for_the_disk_while_a_lower_value_is_being_written(self, a, b):
        self.drive(a, b, 30, 0.01)
        writing = []
        b.disk.save_soon = writing.append
        b.wait(0.25)
        before = b.disk.writes
        self.drive(a, b, 1, 0)
        assert writing
        assert b.disk.writes == before + 1

    @pytest.mark.parametrize("frames", [0, 1])
    def test_nothing_is_written_while_nothing_moves(self, a, b, frames):
        b.hear(*a.send() * frames)
        b.wait(0.5)
        assert b.disk.writes == frames

    def test_nothing_is_delivered_beyond_what_is_stored(self, a, b):
        b.hear(*a.send(), *a.send())
        b.disk.full = True
        b.wait(0.5)
        assert b.hear(*a.send()) == []
        b.disk.full = False
        b.wait(0.5)
        assert b.hear(*a.send()) == [b"data"]

    def test_a_write_that_was_only_slow_does_not_stop_the_receiver_for_good(self, a, b):
        b.hear(*a.send())
        b.disk.trouble = "a write has not finished"
        b.wait(0.5)
        assert b.hear(*a.send()) == [b"data"]


def drive(vehicle, disks=None, keys=None):
    """One sync and one frame, and an orderly stop. Returns those two, and each node's disk."""
    master, a, b = ecus = [Ecu(vehicle, name, (disks or {}).get(name), keys) for name in "MAB"]
    syncs = master.wait(0)
    a.hear(*syncs)
    frames = syncs + a.send()
    assert b.hear(*frames) == [b"data"]
    for ecu in ecus:
        ecu.station.close()
    return frames, {ecu.station.role.name: ecu.disk for ecu in ecus}


def as_version_0_1_filed_them(disks):
    for disk in disks.values():
        disk.values = {name: value for name, value in disk.values.items() if name.endswith("/16/period")}


class TestPeriod:
    @pytest.mark.parametrize("old_store", [False, True])
    @pytest.mark.parametrize(
        ("before", "edit", "keys"),
        [
            (TRIPS, "", {}),
            (TRIPS, "sync.data_id = 99", {}),
            (OWN_SYNC_KEY, "sync.data_id = 99", {}),
            (OWN_SYNC_KEY, "", {"s": "new"}),
            (OWN_SYNC_KEY, "", {"k": "new"}),
        ],
    )
    def test_it_carries_over_an_edit(self, vehicle, before, edit, keys, old_store):
        _, disks = drive(vehicle(before))
        if old_store:
            as_version_0_1_filed_them(disks)
        frames, _ = drive(vehicle(before + edit), disks, keys)
        assert trip_of(frames) == 2

    @pytest.mark.parametrize("old_store", [False, True])
    def test_a_receiver_refuses_old_frames_even_if_a_new_master_starts_afresh(self, vehicle, old_store):
        (_, old), disks = drive(vehicle(OWN_SYNC_KEY))
        if old_store:
            as_version_0_1_filed_them(disks)
        master = Ecu(vehicle(OWN_SYNC_KEY), "M", keys={"s": "new"})
        assert Ecu(master.vehicle, "B", disks["B"], {"s": "new"}).hear(*master.wait(0), old) == []

    @pytest.mark.parametrize("old_store", [False, True])
    def test_it_starts_afresh_when_the_only_key_is_new(self, vehicle, old_store):
        _, disks = drive(vehicle(TRIPS))
        if old_store:
            as_version_0_1_filed_them(disks)
        assert trip_of(drive(vehicle(TRIPS), disks, {"k": "new"})[0]) == 1

    def test_it_starts_afresh_when_every_data_id_is_new(self, vehicle):
        _, disks = drive(vehicle(TRIPS))
        assert trip_of(drive(vehicle(TRIPS.replace("= 7", "= 8") + "sync.data_id = 99"), disks)[0]) == 1

    def test_a_follower_starts_afresh_when_both_of_its_keys_are_new(self, vehicle):
        _, disks = drive(vehicle(OWN_SYNC_KEY))
        del disks["M"]
        assert trip_of(drive(vehicle(OWN_SYNC_KEY), disks, {"s": "new", "k": "newer"})[0]) == 1

    def test_a_follower_is_not_held_back_by_a_key_that_it_lacks(self, vehicle):
        toml = TRIPS + 'messages.Lock = { key = "other", data_id = 8 }'
        shared = vehicle(toml, message() + message("Lock", 0x200, sender="C", receivers="D"))
        _, disks = drive(shared)
        del disks["M"]
        assert trip_of(drive(shared, disks, {"k": "new"})[0]) == 1

    def test_a_message_of_another_scheme_does_not_carry_it(self, vehicle):
        toml = TRIPS + 'messages.Lock = { profile = "autosar-1", key = "other", data_id = 8 }'
        mixed = vehicle(toml, message() + message("Lock", 0x200))
        assert trip_of(drive(mixed, drive(mixed)[1], {"k": "new"})[0]) == 1

    def test_a_store_of_version_0_1_ignores_a_retired_keys_period(self, vehicle):
        disk = Disk({f"{fingerprint('s')}/16/period": 1 << 16, f"{fingerprint('old')}/16/period": 9 << 16})
        assert trip_of(Ecu(vehicle(OWN_SYNC_KEY), "M", disk).wait(0)) == 2

    @pytest.mark.parametrize(("reset_bits", "last_used"), [(20, 0x10001F), (16, 0x10001), (12, 0x1000)])
    def test_other_widths_keep_its_leading_bits(self, vehicle, reset_bits, last_used):
        _, disks = drive(vehicle(TRIPS))
        widths = f"sync.reset_bits = {reset_bits}\nsync.counter_bits = {38 - reset_bits}\nsync.mac_bits = 20"
        b = Ecu(vehicle(TRIPS + widths), "B", disks["B"])
        clock = b.station.static.clocks["pt"]
        assert clock.follow(clock.frame(last_used)) == "resync"
        assert clock.follow(clock.frame(last_used + 1)) is None

    def test_a_node_with_a_blank_disk_follows_the_very_first_period(self, vehicle):
        clock = Ecu(vehicle(TRIPS), "B").station.static.clocks["pt"]
        assert clock.follow(clock.frame(1)) is None

    def test_after_an_orderly_stop_a_follower_takes_the_next_sync(self, vehicle):
        master, a = Ecu(vehicle(TRIPS), "M"), Ecu(vehicle(TRIPS), "A")
        a.hear(*master.wait(0))
        a.station.close()
        a = Ecu(a.vehicle, "A", a.disk)
        a.hear(*master.wait(1))
        assert a.send()

    def test_one_buss_write_keeps_the_period_of_another(self, vehicle):
        two = vehicle(TRIPS + '[buses.body]\ndbc = "pt.dbc"\n' + TRIPS.replace('"k"', '"other"'))
        master = Ecu(two, "M")
        master.wait(0)
        assert [trip_of([sync]) for sync in Ecu(two, "M", master.disk).wait(0)] == [2, 2]


class TestSync:
    @pytest.fixture
    def master(self, vehicle):
        return Ecu(vehicle(TRIPS + "sync.period_ms = 250"), "M")

    def test_the_master_announces_once_a_period(self, master):
        assert [len(master.wait(seconds)) for seconds in (0, 0.2499, 0.0001)] == [1, 0, 1]

    def test_a_long_sync_is_padded_to_an_fd_frame(self, vehicle):
        ((_, data, _),) = Ecu(vehicle(TRIPS + "data_bitrate = 2_000_000\nsync.mac_bits = 40"), "M").wait(0)
        assert data[10:] == bytes(2)

    def test_a_passive_master_announces_nothing(self, master):
        assert Ecu(master.vehicle, "M", passive=True).wait(0) == []

    def test_a_master_that_cannot_store_its_trip_says_so_and_announces_nothing_until_it_can(self, master):
        master.disk.full = True
        assert master.wait(0) == []
        assert [event.kind for event in master.events] == ["sync_failed"]
        master.disk.full = False
        assert trip_of(master.wait(0.25)) == 1

    def test_a_follower_that_cannot_store_a_sync_says_so_and_sends_nothing(self, master):
        a = Ecu(master.vehicle, "A")
        a.disk.full = True
        a.hear(*master.wait(0))
        assert [event.kind for event in a.events] == ["sync_failed"]
        with pytest.raises(SendError, match="no sync"):
            a.send()

    def test_a_forged_sync_is_reported(self, master):
        b = Ecu(master.vehicle, "B")
        b.hear(flipped(*master.wait(0)))
        assert [(event.kind, event.reason) for event in b.events] == [("sync_rejected", "bad_mac")]

    def test_a_forged_frame_is_not_taken_for_a_sender_that_is_far_ahead(self, master):
        b = Ecu(master.vehicle, "B")
        b.hear(*master.wait(0), (0x100, bytes(8), 0))
        assert b.counts()["rejected"] == {"bad_mac": 1}

    def test_a_wrap_of_the_trip_restarts_its_own_counters_and_no_others(self, vehicle):
        toml = TRIPS + 'sync.trip_wrap_window = 1\nmessages.Lock = { profile = "autosar-1", data_id = 8 }'
        wrapping = vehicle(toml, message() + message("Lock", 0x200))
        a, b = Ecu(wrapping, "A"), Ecu(wrapping, "B")
        clock = a.station.static.clocks["pt"]
        last, first = ((clock.sync.id, clock.frame(trip << 16 | 1), 0) for trip in (0xFFFFFF, 1))
        a.hear(last)
        locks = a.send(name="Lock") + a.send(name="Lock")
        b.hear(last, *a.send(), *locks)
        a.hear(first)
        assert b.hear(first, *a.send(b"anew")) == [b"anew"]
        assert b.hear(*locks) == []


class Stored(Freshness):
    """A plug-in that keeps its counter on disk, and never falls behind the wall clock."""

    def __init__(self, context):
        self._context = context

    def next(self):
        self.accept(max(self._context.load() + self._context.options["step"], int(self._context.clock())))
        return self._context.load()

    def candidates(self, sent):
        return [sent] if sent > self._context.load() else []

    def accept(self, value):
        self._context.save(value)


class TestPlugin:
    @pytest.fixture
    def plugged(self, vehicle, plugins, monkeypatch):
        monkeypatch.setattr("secoc.core.static_keys.load_plugin", lambda *_: Stored)
        widths = "freshness_bits = 16\nmac_bits = 32\ndata_bitrate = 2_000_000\n"
        return vehicle(SINGLE.replace("autosar-1", "timestamp") + widths + "profile_options.step = 2000")

    def test_it_loads_0_at_first_and_later_what_it_saved(self, plugged):
        disk = Disk()
        frames = [Ecu(plugged, "A", disk).send()[0] for _ in range(2)]
        assert [int.from_bytes(data[4:6]) for _, data, _ in frames] == [2000, 4000]

    def test_what_a_receiver_saved_outlasts_a_power_cut(self, plugged):
        frames, b = Ecu(plugged, "A").send(), Ecu(plugged, "B")
        assert b.hear(*frames) == [b"data"]
        assert Ecu(plugged, "B", b.disk).hear(*frames) == []


class TestRereading:
    """Edits under which the bytes that a recorded MAC covers would mean something else."""

    WIDE = SINGLE + "freshness_bits = 8\n"

    def restarted(self, vehicle, before, after):
        b = Ecu(vehicle(*before), "B")
        b.station.close()
        return Ecu(vehicle(*after), "B", b.disk)

    def split(self, payload_bytes, freshness_bits, more=""):
        return f"{self.WIDE}freshness_full_bits = {freshness_bits}\n{more}", message(length=payload_bytes)

    def test_another_scheme_is_refused(self, vehicle):
        with pytest.raises(InputError, match=r"Door has run under this key .* change its data_id"):
            self.restarted(vehicle, [TRIPS], [SINGLE])

    @pytest.mark.parametrize(
        ("before", "after"),
        [
            ((4, 32), (2, 48)),
            ((4, 32), (3, 33)),
            ((4, 25), (2, 48)),
            ((2, 64), (1, 65)),
            ((4, 32, "dynamic_length = true"), (1, 40)),
            ((1, 40), (4, 32, "dynamic_length = true")),
        ],
    )
    def test_payload_bytes_cannot_become_freshness(self, vehicle, before, after):
        with pytest.raises(InputError, match="another profile or freshness length"):
            self.restarted(vehicle, self.split(*before), self.split(*after))

    @pytest.mark.parametrize(
        "after", [(4, 40), (2, 40), (2, 32), (4, 32), (4, 31), (2, 48, "messages.Door.key = 'new'")]
    )
    def test_an_edit_under_which_no_old_mac_fits_is_taken(self, vehicle, after):
        b = self.restarted(vehicle, self.split(4, 32), self.split(*after))
        payload = bytes(after[0])
        assert b.hear(*Ecu(b.vehicle, "A").send(payload)) == [payload]

    def test_what_it_has_run_as_is_stored_with_its_counter(self, vehicle):
        b = Ecu(vehicle(*self.split(4, 32)), "B")
        assert b.disk.values == {f"{fingerprint('k')}/7/read_as/single 4/8/8": 1}

    def test_giving_up_freshness_is_taken(self, vehicle):
        unfresh = SINGLE.replace("autosar-1", "autosar-2") + 'carrier = "isotp"'
        assert self.restarted(vehicle, self.split(4, 32), [unfresh, message(length=8)]).station.receivers


def test_one_key_under_two_names_loses_no_counter(vehicle):
    twice = vehicle(
        SINGLE + 'messages.Lock = { key = "copy", data_id = 7 }', message() + message("Lock", 0x200)
    )
    a, b = (Ecu(twice, node, keys={"copy": "k"}) for node in "AB")
    recorded = [frame for _ in range(3) for frame in a.send()]
    b.hear(*recorded)
    b.station.close()
    assert Ecu(twice, "B", b.disk, {"copy": "k"}).hear(*recorded) == []


@pytest.mark.parametrize(
    ("cycle_ms", "arrivals", "asked_at", "ahead"),
    [
        (None, [0], 0, 0),
        (None, [0, 1], 1, 0),  # the first is a whole checkpoint old
        (None, [0, 0.5], 0.5, 1),
        (None, [0, 0.25, 0.5], 1.2, 3),
        (None, [0, 0.25, 0.5], 1.25, 0),  # three gaps have passed
        (1000, [0, 1.5], 1.5, 2),
        (1000, [0, 1.6], 1.6, 0),
        (1001, [0, 1.5], 1.5, 0),
    ],
)
def test_a_receiver_stores_ahead_by_what_it_has_lately_had(cycle_ms, arrivals, asked_at, ahead):
    message = _Arrivals("name", 0, 1, cycle_ms)
    for now in arrivals:
        message.note(now)
    assert message.frames_ahead(asked_at) == ahead


class TestAReceiversReviews:
    @pytest.fixture
    def flowing(self, vehicle):
        """It has had counters 1 to 3, a tenth of a second apart, and has stored 3."""
        a, b = (Ecu(vehicle(SINGLE), node) for node in "AB")
        for _ in range(3):
            b.wait(0.1)
            b.hear(*a.send())
        return a, b

    def stored(self, b):
        return b.disk.values[f"{fingerprint('k')}/7/received"]

    def test_they_go_on_after_the_last_frame_until_the_exact_counter_is_stored(self, flowing):
        a, b = flowing
        b.wait(0.2)
        b.hear(*a.send())
        assert self.stored(b) > 4
        for _ in range(8):
            b.wait(0.25)
        assert (self.stored(b), b.timers.next) == (4, math.inf)

    def test_a_frame_up_to_the_stored_value_needs_no_disk(self, flowing):
        a, b = flowing
        b.hear(*a.send())
        b.disk.full, room = True, self.stored(b) - 4
        assert [len(b.hear(*a.send())) for _ in range(room + 1)] == [1] * room + [0]

    def test_none_is_made_at_once_and_no_frame_waits_for_a_disk_in_trouble(self, flowing):
        a, b = flowing
        assert b.timers.next > b.now
        b.disk.trouble, writes = "it is slow", b.disk.writes
        assert [] in [b.hear(*a.send()) for _ in range(9)]
        assert b.disk.writes == writes
