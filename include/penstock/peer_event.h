/*
 * An eventfd that a peer has sent, and a way to signal it that the peer cannot turn against us.
 *
 * write() will not do: it blocks on a full counter unless O_NONBLOCK is set, and the peer shares
 * both the counter and that flag, and can change them at any moment.
 */
#pragma once

#include <penstock/util.h>

/* On the control thread, for each such descriptor that arrives. Refuses what is no eventfd. */
int peer_event_accept(int fd, struct error *err);

/* On a reactor or the control thread. Never blocks. Does nothing where `fd` is negative. */
void peer_event_signal(int fd);
