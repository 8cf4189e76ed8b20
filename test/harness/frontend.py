"""A virtual machine monitor's side of one vhost-user device, of any type.

It owns the guest's memory, the queues and the in-flight area, which all outlive a connection.
The subclasses in orders.py say in which order the messages go. One thread at a time may send
messages, while any number of others do I/O on the queues.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from harness.memory import DirtyLog, GuestMemory, Region, SharedFile
from harness.rings import PackedRing, Ring, SplitRing
from harness.vhost_user import (
    BACKEND_CONFIG_CHANGE,
    FLAG_NEED_REPLY,
    FLAG_REPLY,
    U64,
    VERSION,
    Channel,
    Connection,
    Feature,
    Message,
    ProtocolError,
    ProtocolFeature,
)
from harness.virtqueue import InterruptThread, Queue
from harness.wait import wait_until


@dataclass(frozen=True)
class Options:
    """What the guest's driver asks for."""

    device_features: int = 0
    queue_count: int = 1
    queue_size: int = 128
    packed: bool = False
    event_idx: bool = True
    indirect: bool = True
    # Where a split ring's 16-bit indexes begin, to reach their wrap-around quickly.
    first_index: int = 0
    # Protocol features to leave out although the monitor knows them.
    declined: int = 0

    @property
    def features(self) -> int:
        return (
            self.device_features
            | Feature.VERSION_1
            | Feature.PROTOCOL_FEATURES
            | Feature.RING_PACKED * self.packed
            | Feature.EVENT_IDX * self.event_idx
            | Feature.INDIRECT_DESC * self.indirect
        )


class FrontEnd(ABC):
    """Use: connect(), start(), I/O on `queues`, close()."""

    KNOWN_FEATURES: ClassVar[int] = (1 << 64) - 1
    KNOWN_PROTOCOL_FEATURES: ClassVar[int]
    # The messages that ask for an acknowledgement.
    FLAGGED: ClassVar[Collection[Message]] = ()

    def __init__(self, path: Path | str, memory: GuestMemory | None = None, **options: Any) -> None:
        self.path = path
        self.options = Options(**options)
        self.memory = memory or self.default_memory()
        self.offered_features = 0
        self.offered_protocol_features = 0
        self.queues: list[Queue] = []
        self.inflight: SharedFile | None = None
        self.dirty_log: DirtyLog | None = None
        self.backend_channel: Channel | None = None
        self._connection: Connection | None = None
        self._interrupts: InterruptThread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def default_memory(self) -> GuestMemory:
        return GuestMemory.like_a_pc()

    @abstractmethod
    def handshake(self) -> None:
        """The messages that follow connecting."""

    @abstractmethod
    def start_device(self, queues: Sequence[Queue]) -> None:
        """The messages that follow the guest's DRIVER_OK, when it has set up these queues."""

    @property
    def connection(self) -> Connection:
        assert self._connection, "the front end is not connected"
        return self._connection

    @property
    def features(self) -> int:
        wanted = self.options.features | (Feature.LOG_ALL if self.dirty_log else 0)
        return int(wanted) & self.offered_features & self.KNOWN_FEATURES

    def has(self, feature: ProtocolFeature) -> bool:
        return bool(self.connection.protocol_features & feature)

    # The device's life

    def connect(self) -> None:
        self._connection = Connection(self.path, self.FLAGGED)
        self.handshake()
        if not self.queues:
            self._create_queues()

    def start(self, indexes: Sequence[int] | None = None) -> None:
        """Starts the device with these queues set up; by default all."""
        self.start_device(self.queues if indexes is None else [self.queues[i] for i in indexes])
        self.connection.sync()

    def stop(self) -> None:
        """Stops the device as QEMU does, so that start() resumes it."""
        for queue in self.queues:
            self.send_enable(queue, False)
        for queue in self.queues:
            if queue.started:
                self.stop_queue(queue)

    def reboot(self, **options: Any) -> None:
        """Resets the device, for a new driver with these options changed. start() comes next."""
        self.stop()
        if self.has(ProtocolFeature.RESET_DEVICE):
            self.connection.tell(Message.RESET_DEVICE)
        self._destroy_queues()
        self.options = dataclasses.replace(self.options, **options)
        self._create_queues()

    def disconnect(self) -> None:
        for channel in (self._connection, self.backend_channel):
            if channel:
                channel.close()
        self._connection = self.backend_channel = None

    def reconnect(self) -> None:
        """Hangs up, waits for a back end, and resumes the queues that were running."""
        self.disconnect()
        running = [queue for queue in self.queues if queue.started]
        for queue in running:
            queue.base = self.base_after_crash(queue)

        def resumed() -> bool:
            try:
                self.connect()
                self.start([queue.index for queue in running])
            except (FileNotFoundError, ConnectionError):
                self.disconnect()
                return False
            return True

        wait_until(resumed, f"a back end at {self.path}")

    def base_after_crash(self, queue: Queue) -> int:
        """QEMU falls back on a split ring's used index, and has nothing new for a packed ring."""
        return queue.ring.used_index if isinstance(queue.ring, SplitRing) else queue.base

    def close(self) -> None:
        self.disconnect()
        self._destroy_queues()
        if self.dirty_log:
            self.dirty_log.close()
        self.memory.close()

    def _create_ring(self) -> Ring:
        size, event_idx = self.options.queue_size, bool(self.features & Feature.EVENT_IDX)
        if not self.options.packed:
            return SplitRing(self.memory, size, event_idx, self.options.first_index)
        if not self.features & Feature.RING_PACKED:
            raise ProtocolError("packed rings were not negotiated")
        return PackedRing(self.memory, size, event_idx)

    def _create_queues(self) -> None:
        indexes = range(self.options.queue_count)
        self.queues = [Queue(index, self.memory, self._create_ring()) for index in indexes]
        self._interrupts = InterruptThread(self.queues)

    def _destroy_queues(self) -> None:
        if self._interrupts:
            self._interrupts.stop()
        if self.inflight:
            self.inflight.close()
        for queue in self.queues:
            queue.close()
        self.queues, self.inflight, self._interrupts = [], None, None

    # One queue's life

    def start_queue(self, queue: Queue) -> None:
        for send in (self.send_num, self.send_base, self.send_addr, self.send_kick, self.send_call):
            send(queue)
        self.enable_queue(queue, True)

    def stop_queue(self, queue: Queue) -> int:
        queue.base = self.connection.get_vring_base(queue.index)
        queue.started = False
        return queue.base

    def enable_queue(self, queue: Queue, enabled: bool) -> None:
        self.send_enable(queue, enabled)
        self.connection.sync()

    # Changes while running

    def plug(self, region: Region) -> Region:
        self.memory.add(region)
        if self.has(ProtocolFeature.CONFIGURE_MEM_SLOTS):
            self.connection.add_mem_reg(region)
        else:
            self.connection.set_mem_table(self.memory.regions)
        self.connection.sync()
        return region

    def unplug(self, region: Region) -> None:
        self.memory.remove(region)
        if self.has(ProtocolFeature.CONFIGURE_MEM_SLOTS):
            self.connection.rem_mem_reg(region)
        else:
            self.connection.set_mem_table(self.memory.regions)
        self.connection.sync()
        region.close()

    def start_logging(self) -> DirtyLog:
        self.dirty_log = DirtyLog(self.memory.end)
        self.send_log()
        self._announce_logging()
        return self.dirty_log

    def stop_logging(self) -> None:
        assert self.dirty_log, "logging is off"
        self.dirty_log.close()
        self.dirty_log = None
        self._announce_logging()

    def _announce_logging(self) -> None:
        self.send_features()
        for queue in self.queues:
            if queue.started:
                self.send_addr(queue)
        self.connection.sync()

    def wait_for_config_change(self, size: int) -> bytes:
        """Returns the new configuration. Like QEMU, it reads that before it acknowledges."""
        assert self.backend_channel, "there is no back-end channel"
        received = self.backend_channel.receive()
        if received.message != BACKEND_CONFIG_CHANGE:
            raise ProtocolError(f"expected a configuration change, got {received}")
        config = self.connection.get_config(0, size)
        if received.flags & FLAG_NEED_REPLY:
            self.backend_channel.send(received.message, U64.pack(0), flags=VERSION | FLAG_REPLY)
        return config

    # Steps for the orders. Each does nothing without the protocol feature that it needs.

    def get_features(self) -> None:
        self.offered_features = self.connection.get_u64(Message.GET_FEATURES)

    def send_features(self) -> None:
        self.connection.set_u64(Message.SET_FEATURES, self.features)

    def negotiate_protocol(self) -> None:
        offered = self.connection.get_u64(Message.GET_PROTOCOL_FEATURES)
        self.offered_protocol_features = offered
        wanted = int(self.KNOWN_PROTOCOL_FEATURES) & ~int(self.options.declined)
        self.connection.set_protocol_features(offered & wanted)

    def check_queue_count(self) -> None:
        if self.has(ProtocolFeature.MQ):
            limit = self.connection.get_u64(Message.GET_QUEUE_NUM)
            if limit < self.options.queue_count:
                raise ProtocolError(f"the back end has only {limit} queues")

    def open_backend_channel(self) -> None:
        if self.has(ProtocolFeature.BACKEND_REQ):
            self.backend_channel = self.connection.open_backend_channel()

    def send_memory(self) -> None:
        if not self.has(ProtocolFeature.CONFIGURE_MEM_SLOTS):
            self.connection.set_mem_table(self.memory.regions)
            return
        for region in self.memory.regions:
            self.connection.add_mem_reg(region)

    def send_inflight(self) -> None:
        if self.has(ProtocolFeature.INFLIGHT_SHMFD):
            shape = (self.options.queue_count, self.options.queue_size)
            self.inflight = self.inflight or self.connection.get_inflight_fd(*shape)
            self.connection.set_inflight_fd(self.inflight, *shape)

    def send_log(self) -> None:
        if self.dirty_log:
            self.connection.set_log_base(self.dirty_log)

    def send_num(self, queue: Queue) -> None:
        self.connection.set_vring_state(Message.SET_VRING_NUM, queue.index, queue.ring.size)

    def send_base(self, queue: Queue) -> None:
        self.connection.set_vring_state(Message.SET_VRING_BASE, queue.index, queue.base)

    def send_addr(self, queue: Queue) -> None:
        descriptors, driver, device = map(self.memory.user_address, queue.ring.areas)
        log_address = queue.ring.areas[2] if self.dirty_log else None
        self.connection.set_vring_addr(queue.index, descriptors, driver, device, log_address)

    def send_kick(self, queue: Queue) -> None:
        self.connection.set_vring_fd(Message.SET_VRING_KICK, queue.index, queue.kick_fd)
        queue.started = True

    def send_call(self, queue: Queue) -> None:
        self.connection.set_vring_fd(Message.SET_VRING_CALL, queue.index, queue.call_fd)

    def send_err(self, queue: Queue) -> None:
        self.connection.set_vring_fd(Message.SET_VRING_ERR, queue.index, queue.error_fd)

    def send_enable(self, queue: Queue, enabled: bool = True) -> None:
        self.connection.set_vring_state(Message.SET_VRING_ENABLE, queue.index, enabled)
