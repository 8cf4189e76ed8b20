"""What the tests drive the daemon with. Standard library only, so that it also runs in a guest.

    with attach_blk(serve_new(daemon, "uring"), packed=True) as disk, Load(disk) as load:
        daemon.rpc(...)
        load.wait_for_progress()

| Layer     | Modules                   | To send something malformed                         |
|-----------|---------------------------|-----------------------------------------------------|
| Daemon    | daemon, serving, wait     |                                                     |
| Transport | vhost_user, memory        | Channel.send(), Channel.socket, Region.fd           |
| Rings     | rings, virtqueue, layout  | Queue.submit_buffers(), Ring.descriptors and driver |
| Monitor   | frontend, orders          | FrontEnd.send_*() in any order, inflight.view       |
| Driver    | disk (the interface), blk | BlkDisk.submit()                                    |
| Load      | load, on any Disk         |                                                     |

PENSTOCK_TEST_TIMEOUT_S shortens the wait before a hang counts as a failure.
"""
