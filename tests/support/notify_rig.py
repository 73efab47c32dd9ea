"""The scheduler, driven by hand, with its events recorded as the loop records them."""

from clustertool.model.space import Value
from clustertool.scheduler import events as e
from clustertool.store.records import Store
from clustertool.supervisor.notify.events import EventFinder
from tests.support.scheduler_rig import Rig


class NotifyRig(Rig):
    _told_to = 0

    def restart(self):
        self.scheduler = self.store.scheduler_state(self.now)
        self._finder = EventFinder(self.scheduler)
        self.send(e.NodesConfigured(list(self.slots), node_lost_s=100))
        for name in self.slots:
            self.connect(name)

    def send(self, event):
        def record(changes):
            Store.record(self.store, changes)
            self.store.add_events(self._finder.in_step(event, changes, self.now))

        self.store.record = record  # which `Rig` calls once, before it plays the nodes' answers
        super().send(event)

    def submit(self, count, name="s", **keys):
        self.store.add_settings(name, {str(n): {"n": Value(str(n), n)} for n in range(count)})
        super().submit(count, name, **keys)

    def report(self, **values):
        """By the attempt that `end` ends next."""
        self.store.add_points(next(iter(self.alive)), [(1, {"seconds": 1, "values": values})], 1)

    def watch(self, seconds):
        for _ in range(int(seconds)):
            self.wait(1)
            self.store.add_events(self._finder.lasting(self.now, self.now))

    def events(self):
        return [event for _, event in self.store.events()]

    def told(self):
        """The events since the last call, in short."""
        new, self._told_to = self.store.events(self._told_to), self.store.events_end()
        words = ((one.kind, one.sweep or one.node, one.trial) for _, one in new)
        return [" ".join(filter(None, one)) for one in words]
