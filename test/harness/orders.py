"""The monitors that the daemon must serve, each with its own order of messages."""

import os
from collections.abc import Callable, Sequence
from typing import ClassVar

from harness.frontend import FrontEnd
from harness.memory import MIB, GuestMemory, Region
from harness.rings import SplitRing
from harness.vhost_user import Feature, Message, ProtocolFeature
from harness.virtqueue import Queue


def each(queues: Sequence[Queue], *steps: Callable[[Queue], None]) -> None:
    for queue in queues:
        for step in steps:
            step(queue)


class Qemu(FrontEnd):
    """QEMU 7.2's vhost-user-blk."""

    KNOWN_PROTOCOL_FEATURES: ClassVar[int] = (
        ProtocolFeature.MQ
        | ProtocolFeature.LOG_SHMFD
        | ProtocolFeature.REPLY_ACK
        | ProtocolFeature.BACKEND_REQ
        | ProtocolFeature.CONFIG
        | ProtocolFeature.INFLIGHT_SHMFD
        | ProtocolFeature.RESET_DEVICE
        | ProtocolFeature.CONFIGURE_MEM_SLOTS
    )
    FLAGGED: ClassVar[set[Message]] = {
        Message.SET_BACKEND_REQ_FD,
        Message.SET_MEM_TABLE,
        Message.ADD_MEM_REG,
        Message.REM_MEM_REG,
        Message.SET_CONFIG,
    }
    _slots_sent = False

    def handshake(self) -> None:
        self._slots_sent = False
        self.get_features()
        self.negotiate_protocol()
        self.check_queue_count()
        if self.has(ProtocolFeature.CONFIGURE_MEM_SLOTS):
            self.connection.get_u64(Message.GET_MAX_MEM_SLOTS)
        self.open_backend_channel()
        self.connection.tell(Message.SET_OWNER)
        self.get_features()
        # Until the guest unmasks a queue, its calls go to a descriptor that nobody reads.
        with open(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "rb") as masked:
            for index in range(self.options.queue_count):
                self.connection.set_vring_fd(Message.SET_VRING_CALL, index, masked.fileno())
                self.connection.set_vring_fd(Message.SET_VRING_ERR, index, masked.fileno())
        # On a reconnection it keeps the configuration that it has.
        if not self.queues and self.has(ProtocolFeature.CONFIG):
            self.connection.get_config(0, 57)

    def send_memory(self) -> None:
        """QEMU remembers which slots a connection has, across stops and resets."""
        if not self._slots_sent:
            super().send_memory()
        self._slots_sent = self.has(ProtocolFeature.CONFIGURE_MEM_SLOTS)

    def start_device(self, queues: Sequence[Queue]) -> None:
        self.send_features()
        self.send_inflight()
        each(self.queues, self.send_call, self.send_err)
        self.start_rings(queues)

    def start_rings(self, queues: Sequence[Queue]) -> None:
        self.send_features()
        self.send_memory()
        each(queues, self.send_num, self.send_base, self.send_addr, self.send_kick)
        self.send_log()
        each(self.queues, self.send_enable)


class Qemu11(Qemu):
    """Waits for more acknowledgements, and resets the device before its first start."""

    FLAGGED = Qemu.FLAGGED | {
        Message.SET_VRING_CALL,
        Message.SET_VRING_ERR,
        Message.SET_VRING_KICK,
        Message.SET_VRING_ENABLE,
    }

    def handshake(self) -> None:
        super().handshake()
        if not self.queues and self.has(ProtocolFeature.RESET_DEVICE):
            self.connection.tell(Message.RESET_DEVICE)


class QemuScsi(Qemu):
    """QEMU 7.2's vhost-user-scsi: the in-flight area before the features, and the calls last."""

    def start_device(self, queues: Sequence[Queue]) -> None:
        self.send_inflight()
        self.start_rings(queues)
        each(queues, self.send_call, self.send_err)


class CloudHypervisor(FrontEnd):
    KNOWN_FEATURES = FrontEnd.KNOWN_FEATURES ^ int(Feature.RING_PACKED)
    KNOWN_PROTOCOL_FEATURES = Qemu.KNOWN_PROTOCOL_FEATURES ^ ProtocolFeature.RESET_DEVICE
    FLAGGED = frozenset(Message)

    def handshake(self) -> None:
        self.connection.tell(Message.SET_OWNER)
        self.get_features()
        self.negotiate_protocol()
        self.check_queue_count()

    def start_device(self, queues: Sequence[Queue]) -> None:
        self.send_features()
        self.connection.set_mem_table(self.memory.regions)
        each(queues, self.send_num)
        self.send_inflight()
        each(queues, self.send_addr, self.send_base, self.send_call, self.send_kick)
        self.open_backend_channel()
        each(queues, self.send_enable)

    def base_after_crash(self, queue: Queue) -> int:
        """The guest's available index, which is past requests that nobody has fetched."""
        assert isinstance(queue.ring, SplitRing)
        return queue.ring.avail_index


class Firecracker(FrontEnd):
    BLK_RO_AND_FLUSH = 1 << 5 | 1 << 9
    KNOWN_FEATURES = (
        int(Feature.VERSION_1 | Feature.EVENT_IDX | Feature.PROTOCOL_FEATURES) | BLK_RO_AND_FLUSH
    )
    KNOWN_PROTOCOL_FEATURES = ProtocolFeature.CONFIG

    def handshake(self) -> None:
        self.connection.tell(Message.SET_OWNER)
        self.get_features()
        self.negotiate_protocol()
        self.connection.get_config(0, 60)

    def start_device(self, queues: Sequence[Queue]) -> None:
        self.send_features()
        self.send_memory()
        each(queues, self.send_num, self.send_addr, self.send_base, self.send_call, self.send_kick)
        each(queues, self.send_enable)


class Libblkio(FrontEnd):
    """Its regions have host virtual addresses for guest addresses, and need not be page aligned."""

    REQUIRED = (
        ProtocolFeature.REPLY_ACK | ProtocolFeature.CONFIG | ProtocolFeature.CONFIGURE_MEM_SLOTS
    )
    KNOWN_PROTOCOL_FEATURES = REQUIRED | ProtocolFeature.MQ
    FLAGGED = frozenset(Message)

    def default_memory(self) -> GuestMemory:
        first, second = 0x7F00_0000_0000, 0x7F10_0000_0200
        unaligned = Region(second, 32 * MIB + 0x40, offset=0x200, user_address=second)
        return GuestMemory([Region(first, 32 * MIB, user_address=first), unaligned])

    def handshake(self) -> None:
        self.connection.tell(Message.SET_OWNER)
        self.get_features()
        self.send_features()
        self.negotiate_protocol()
        assert self.connection.protocol_features & self.REQUIRED == self.REQUIRED
        self.connection.get_u64(Message.GET_MAX_MEM_SLOTS)
        self.check_queue_count()

    def start_device(self, queues: Sequence[Queue]) -> None:
        self.send_memory()
        for queue in queues:
            self.start_queue(queue)
